"""Test answers that no training row has, which an expert of labels can never give."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from cfr_ray.data.advice import setting
from cfr_ray.data.labels import OUT_OF_SCOPE, key_of, labels_in
from cfr_ray.data.rows import Rows

_MOST_ANSWERS = 5000
_MAY_MEAN_NONE = 3
"""From this many rows on, an untaught answer may be the data's word for out of scope."""


def repeated_answers(train: Rows, *, several: bool) -> list[str]:
    """The labels of these rows. Empty if their answers seldom repeat, as with free text."""
    first = np.unique(train.answers, return_index=True)[1]
    if len(first) > _MOST_ANSWERS or not (several or 2 * len(first) <= len(train)):
        return []
    answers = [sample.answers[0] for sample in train.take(np.sort(first))]
    return [label for each in answers for label in labels_in(each)] if several else answers


def about_untaught(test: Rows, taught: Collection[str], *, several: bool) -> str | None:
    """A warning, if some test rows ask for a label that is not among those that were taught."""
    known, untaught = {*map(key_of, taught), OUT_OF_SCOPE}, Counter[str]()
    _, first, counts = np.unique(test.answers, return_index=True, return_counts=True)
    order = np.argsort(first)
    for sample, count in zip(test.take(first[order]), counts[order].tolist(), strict=True):
        labels = labels_in(sample.answers[0]) if several else sample.answers
        unknown = [label for label in labels if key_of(label) not in known]
        if unknown and (several or len(unknown) == len(labels)):
            untaught[unknown[0]] += count
    if not (taught and untaught):
        return None
    commonest = untaught.most_common(3)
    text = (
        f"{untaught.total():,} of {len(test):,} test rows have an answer that never occurs in "
        f"training, such as {', '.join(repr(label[:80]) for label, _ in commonest)}"
    )
    label, count = commonest[0]
    if count < _MAY_MEAN_NONE:
        return text
    return f"{text}. If the first means out of scope, pass {setting('none', label[:80])} to say so"
