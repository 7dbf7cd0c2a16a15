"""What to tell the user of a row that has no question or no answer."""

import re

from cfr_ray.data.advice import quoted, setting
from cfr_ray.data.fields.columns import plain
from cfr_ray.data.fields.row import Row
from cfr_ray.errors import DataError

NO_ANSWER = "no answer"
_NEVER = re.compile("^rejected|(id|idx|index)$")


def missing(row: Row, *, question: bool, answer: bool, has_images: bool) -> DataError:
    """Its advice is a guess at the keys: the longest text asks, and the last other answers."""
    role = "question" if question else "answer"
    kind = f"no {role}"
    if keys := row.columns.candidates(tuple(row.fields)).get(role):
        return DataError(f"{kind}: {keys[0]!r} is empty")
    spare = [key for key in row.others() if not _NEVER.search(plain(key))]
    advice = []
    if question:
        texts = [key for key in spare if isinstance(row.fields[key], str)]
        asks = max(texts, key=lambda k: ("?" in row.fields[k], len(row.fields[k])), default=None)
        only_labels = has_images and (asks is None or " " not in row.fields[asks].strip())
        if only_labels or (has_images and answer and len(spare) == 1):
            advice.append(setting("question", "What is this?"))
        elif asks is not None:
            advice.append(setting("columns.question", asks))
            spare.remove(asks)
    if answer and spare:
        advice.append(setting("columns.answer", spare[-1]))
    text = f"{kind}: the row has {quoted(row.fields) or 'no keys'}"
    if advice:
        text += f". Pass {' '.join(advice)} if that fits"
    if question and has_images:
        text += ". To classify images with no question, use the preset cpu-lear"
    return DataError(text)
