"""Refusing the rows of detection and segmentation sets, which ask no question."""

import re
from typing import Any

from cfr_ray.data.advice import not_questions_and_answers, quoted, setting
from cfr_ray.data.fields.columns import plain
from cfr_ray.data.fields.pictures import kind_of_file
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import is_empty, listed
from cfr_ray.data.problems import ColumnError

_BOX = re.compile("b(ounding)?box(es)?|boxes|box2d|coordinates|polygons?|segmentations?")
_CORNER = re.compile("(bbox)?([xy](min|max|[12])|bbox[xy]|bbox(width|height|w|h))")
_MASK = re.compile("mask|seg|annotation|label|trimap")


def refuse_regions(row: Row) -> None:
    """For a row with an image. Whoever names the answer's column has chosen what to learn."""
    roles = row.columns.candidates(tuple(row.fields))
    if "question" in roles or "answer" in row.columns.mapped or row.settings.template:
        return
    answers = roles.get("answer", [])
    if not all(plain(key) in ("label", "labels") for key in answers):
        return
    keys = [key for key in row.fields if plain(key) not in row.columns.ignored]
    others = [key for key in keys if key not in roles.get("image", keys)]
    for key in (key for key in others if key in answers or not answers):
        if _MASK.search(plain(key)) and kind_of_file(row.fields[key]) == "image":
            raise not_questions_and_answers("segmentation", f"{key!r} holds a mask")
    corners = [key for key in keys if _CORNER.fullmatch(plain(key))]
    boxes = [key for key in keys if key not in answers and _holds_boxes(key, row.fields[key])]
    if len(corners) >= 4 or boxes:
        error = not_questions_and_answers(
            "detection", f"it has boxes in {quoted(boxes or corners)}"
        )
        if key := next(iter(answers + boxes), ""):
            advice = f"To learn {key!r} as it is, pass {setting('columns.answer', key)} instead"
            raise ColumnError(f"{error}. {advice}")
        raise error


def _holds_boxes(key: str, value: Any) -> bool:
    if _BOX.fullmatch(plain(key)):
        return not is_empty(value)
    objects = (item for item in listed(value)[:1] if isinstance(item, dict))
    return any(_BOX.fullmatch(plain(name)) for item in objects for name in item)
