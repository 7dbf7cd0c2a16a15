"""Donut's `ground_truth`, in which only `gt_parse` or `gt_parses` is the answer."""

from cfr_ray.data.fields.ignored_keys import list_inner
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import json_text, listed, parsed
from cfr_ray.data.layouts.base import InnerRows


def read(row: Row) -> InnerRows | None:
    for key in row.keys("answer"):
        value = row.fields[key]
        truth = parsed(value.strip()) if isinstance(value, str) and "gt_parse" in value else value
        if not isinstance(truth, dict):
            continue
        if truth.get("gt_parse") is not None:
            list_inner(row, key, truth, {"gt_parse"})
            return [row.fields | {key: json_text(truth["gt_parse"], "answer")}]
        if parses := listed(truth.get("gt_parses")):
            list_inner(row, key, truth, {"gt_parses"})
            if not all(isinstance(p, dict) and p.keys() == {"question", "answer"} for p in parses):
                return [row.fields | {key: [json_text(each, "answer") for each in parses]}]
            answers: dict[str, list[object]] = {}
            for each in parses:
                answers.setdefault(str(each["question"]), []).extend(listed(each["answer"]))
            shared = {name: each for name, each in row.fields.items() if name != key}
            return [shared | {"question": asked, key: given} for asked, given in answers.items()]
    return None
