"""A list of turns: LLaVA, ShareGPT, LLaMA-Factory and OpenAI's chat format."""

from cfr_ray.data.advice import setting
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import is_empty
from cfr_ray.data.layouts.base import Dialogue, has_question
from cfr_ray.data.layouts.turns import are_turns, read_turns
from cfr_ray.errors import DataError


def read(row: Row) -> Dialogue | None:
    if (key := turns_key(row)) is None:
        return None
    messages = read_turns(row, key)
    for other in () if "turns" in row.columns.mapped else row.keys("question"):
        copy = row.fields[other]
        if not is_empty(copy) and not any(str(copy).strip() in m.text for m in messages):
            raise DataError(
                f"two candidates for the question: {key!r} and {other!r}. "
                f"Pass {setting('columns.turns', key)} to choose the first"
            )
    row.use("question", key)
    if messages and messages[-1].role == "assistant":
        row.use("answer", key)
    if messages and messages[0].role == "system":
        row.use("system", key)
    return Dialogue(messages)


def turns_key(row: Row) -> str | None:
    """A usual name or, where nothing else asks, any key that holds turns."""
    if row.settings.template or ("question" in row.columns.mapped and row.keys("question")):
        return None
    if (key := row.key("turns")) is not None:
        return None if is_empty(row.fields[key]) and has_question(row) else key
    if has_question(row):
        return None
    lists = (key for key in row.others() if not isinstance(row.fields[key], dict))
    others = (key for key in lists if key not in row.keys("history"))
    return next((key for key in others if are_turns(row.fields[key])), None)
