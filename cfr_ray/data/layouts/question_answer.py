"""A question under one key and its answer under another: tables, VQA files and Alpaca."""

from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import text_of
from cfr_ray.data.layouts.base import Dialogue, Message
from cfr_ray.data.layouts.parts import user_message


def read(row: Row) -> Dialogue:
    if row.settings.template:
        return Dialogue([Message("user", [])], is_conversation=False)
    key, fixed = row.key("question"), row.settings.question
    text = "" if key is None else text_of(row.use("question", key), f"question {key!r}")
    asked = user_message(text)
    if key is not None and asked.images:
        row.use("image", key)
    if not asked.text:
        asked.parts.append(fixed or "")
    lacking = not asked.text and fixed is None and None not in asked.parts
    return Dialogue([asked], is_conversation=False, lacks_question=lacking)
