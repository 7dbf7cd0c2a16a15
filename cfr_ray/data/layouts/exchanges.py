"""A conversation as a list of exchanges: The Cauldron, FineVision and XTuner."""

from typing import Any

from cfr_ray.data.advice import quoted
from cfr_ray.data.fields.columns import plain
from cfr_ray.data.fields.ignored_keys import report_inner
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import any_text, json_text, listed, text_of
from cfr_ray.data.layouts.base import Dialogue, Message, has_question
from cfr_ray.data.layouts.parts import user_message
from cfr_ray.errors import DataError

_PAIRS = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output"))


def read(row: Row) -> Dialogue | None:
    keys = [] if has_question(row) else row.keys("turns") or row.others()
    for key in keys:
        exchanges = listed(row.fields[key])
        if exchanges and _pair(exchanges[0]):
            row.use("question", key)
            row.use("answer", key)
            return Dialogue([m for each in exchanges for m in _messages(row, key, each)])
    return None


def _pair(exchange: Any) -> tuple[str, str] | None:
    keys = {plain(key): key for key in exchange} if isinstance(exchange, dict) else {}
    return next(((keys[a], keys[b]) for a, b in _PAIRS if a in keys and b in keys), None)


def _messages(row: Row, key: str, exchange: Any) -> list[Message]:
    if not (pair := _pair(exchange)):
        has = quoted(exchange) if isinstance(exchange, dict) else "no keys"
        raise DataError(f"unreadable conversation: an exchange in {key!r} has {has}")
    asked = user_message(text_of(exchange[pair[0]], "question"))
    reply = exchange[pair[1]]
    text = json_text(reply, "answer") if reply == [] or isinstance(reply, dict) else None
    messages = [asked, Message("assistant", [text or any_text(reply, "answer")])]
    if system := text_of(exchange.get("system"), "system prompt"):
        row.use("system", key)
        messages.insert(0, Message("system", [system]))
    report_inner(row, key, exchange, [each for each in exchange if each not in (*pair, "system")])
    return messages
