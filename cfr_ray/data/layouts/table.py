"""Every layout. The first that recognises a row reads it."""

from cfr_ray.data.fields.row import Row
from cfr_ray.data.layouts import (
    conversation,
    donut,
    exchanges,
    label_studio,
    nested,
    parallel_lists,
    prompt_completion,
    question_answer,
    stem,
)
from cfr_ray.data.layouts.base import Dialogue, InnerRows, Layout

LAYOUTS: dict[str, Layout] = {
    "prompt_completion": prompt_completion.read,
    "exchanges": exchanges.read,
    "conversation": conversation.read,
    "label_studio": label_studio.read,
    "donut": donut.read,
    "nested": nested.read,
    "stem": stem.read,
    "parallel_lists": parallel_lists.read,
    "question_answer": question_answer.read,
}


def read_layout(row: Row) -> Dialogue | InnerRows:
    for layout in LAYOUTS.values():
        if (found := layout(row)) is not None:
            return found
    raise AssertionError("The last layout takes any row.")
