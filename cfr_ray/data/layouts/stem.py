"""A question that is an object with its stem and choices: ARC, OpenBookQA and CommonsenseQA."""

from cfr_ray.data.fields.row import Row
from cfr_ray.data.layouts.base import InnerRows


def read(row: Row) -> InnerRows | None:
    for key in row.keys("question"):
        if isinstance(asked := row.fields[key], dict) and isinstance(asked.get("stem"), str):
            parts = {name: value for name, value in asked.items() if name != "stem"}
            if parts.keys().isdisjoint(row.fields):
                return [row.fields | parts | {key: asked["stem"]}]
    return None
