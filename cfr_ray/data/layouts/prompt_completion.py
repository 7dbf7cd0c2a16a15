"""A prompt and its reply under two keys, either of them as turns: TRL, and preference pairs."""

from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import text_of
from cfr_ray.data.layouts.base import Dialogue, Message
from cfr_ray.data.layouts.parts import user_message
from cfr_ray.data.layouts.turns import are_turns, read_turns


def read(row: Row) -> Dialogue | None:
    if row.settings.template:
        return None
    reply = next((key for key in row.keys("answer") if are_turns(row.fields[key])), None)
    prompt = next((key for key in row.keys("question") if are_turns(row.fields[key])), None)
    if reply is None and prompt is None:
        return None
    replies = [] if reply is None else read_turns(row, reply)
    if reply is not None:
        row.use("answer", reply)
        if any(message.role == "user" for message in replies):  # It repeats its prompt.
            row.use("question", reply)
            return Dialogue(replies)
    prompt = prompt or row.key("turns") or row.key("question")
    if prompt is None:
        return Dialogue([Message("user", []), *replies], is_conversation=False, lacks_question=True)
    if are_turns(value := row.use("question", prompt)):
        return Dialogue(read_turns(row, prompt) + replies)
    return Dialogue([user_message(text_of(value, f"question {prompt!r}")), *replies])
