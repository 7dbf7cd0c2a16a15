"""From a row to its sample: its layout gives the turns, and the other keys are added to them."""

from dataclasses import replace

from cfr_ray.data.advice import quoted
from cfr_ray.data.call_text import spelled
from cfr_ray.data.fields.answer_columns import keyed_answers, one_hot_answer
from cfr_ray.data.fields.answers import (
    in_or_out_of_scope,
    rating_of,
    refuse_placeholders,
)
from cfr_ray.data.fields.columns import matching, plain
from cfr_ray.data.fields.linked_images import linked_images
from cfr_ray.data.fields.missing import NO_ANSWER, missing
from cfr_ray.data.fields.options import Options, options_of
from cfr_ray.data.fields.regions import refuse_regions
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.row_images import keyed_images, refuse_unseen
from cfr_ray.data.fields.values import any_text, is_empty, text_of, truth
from cfr_ray.data.image_files import ImageFiles
from cfr_ray.data.images import Picture
from cfr_ray.data.layouts.base import Dialogue, Message
from cfr_ray.data.layouts.parts import user_message
from cfr_ray.data.layouts.tool_use import tools_of
from cfr_ray.data.layouts.turns import history_of, system_of
from cfr_ray.data.sample import MODEL_LABELLED, Sample, Turn, conversation
from cfr_ray.errors import DataError


def to_sample(
    row: Row, dialogue: Dialogue, files: ImageFiles, number: int | str, *, answers: bool
) -> Sample:
    """With `answers`, a row must have one that may be learned. Its images are not yet checked."""
    is_marked = _is_model_labelled(row)
    messages = [*history_of(row), *dialogue.messages]
    options = _fill_template(row, messages) if row.settings.template else None
    inline = [picture for message in messages for picture in message.images]
    images = keyed_images(row, inline, files) + inline
    images = images or linked_images(row, messages, files)
    if answers and images and not dialogue.is_conversation:
        refuse_regions(row)
    tools = tools_of(row, messages)
    last = _take_reply(row, messages, images, must_be_good=answers)
    calling = Turn.of("assistant", [last.text], last.calls) if last and last.calls else None
    reply = spelled(calling) if calling else last and last.text
    # An image to classify has an empty question, and takes no other text.
    if not row.settings.template and row.settings.question != "":
        options = _add_context_and_options(row, messages)
    system = system_of(row)
    if system and [(m.role, m.text) for m in messages[:1]] != [("system", system)]:
        messages.insert(0, Message("system", [system]))

    accepted: tuple[str, ...] = (reply,) if reply else ()
    rename = options.named_by if options else lambda answer: answer
    accepted = tuple(dict.fromkeys(accepted + keyed_answers(row, rename, has_reply=bool(reply))))
    identity = row.take("id")
    if answers and not accepted and not dialogue.is_conversation:
        accepted = one_hot_answer(row)
    accepted = in_or_out_of_scope(row, accepted)
    asked = [message.text for message in messages if message.role == "user"]
    refuse_unseen(row, asked, files, has_images=bool(images))
    if dialogue.lacks_question or (answers and not accepted):
        raise _incomplete(row, dialogue, lacks_answer=answers and not accepted, images=images)
    for text in accepted[:1]:
        refuse_placeholders(text)
    if not images and any(None in message.parts for message in messages):
        raise DataError(
            f"image not found: the text has <image>, and none of the keys {quoted(row.fields)} "
            "holds an image"
        )
    turns = conversation([(m.role, m.parts, m.calls, m.call_id) for m in messages], len(images))
    if not all(message.learned for message in messages):
        turns = tuple(replace(t, learned=m.learned) for t, m in zip(turns, messages, strict=True))
    identity = identity if type(identity) is int else text_of(identity, "id") or number
    said = turns, tuple(images), accepted
    return Sample(*said, identity, row.place, tools, reply=calling, model_labelled=is_marked)


def _is_model_labelled(row: Row) -> bool:
    if MODEL_LABELLED not in row.fields:
        return False
    value = row.use("mark", MODEL_LABELLED)
    if truth(value) is None and not is_empty(value):
        raise DataError(f"unclear mark: {MODEL_LABELLED!r} is {value!r:.40}. Write true or false")
    return bool(truth(value))


def _incomplete(
    row: Row, dialogue: Dialogue, *, lacks_answer: bool, images: list[Picture]
) -> DataError:
    if dialogue.is_conversation and not row.others():
        return DataError(f"{NO_ANSWER}: the conversation must end with the assistant's text")
    question = dialogue.lacks_question
    return missing(row, question=question, answer=lacks_answer, has_images=bool(images))


def _take_reply(
    row: Row, messages: list[Message], images: list[Picture], *, must_be_good: bool
) -> Message | None:
    """Remove the last reply and return it. Exchanges with zero weight after it go too."""
    replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
    if must_be_good and replies and messages[-1].role == "tool" and not row.keys("answer"):
        row.warn("last result", "no reply follows the last tool's result, so it is left out")
        while messages[-1].role == "tool":
            messages.pop()
    last = messages[-1].text if replies and replies[-1] == len(messages) - 1 else None
    rating = rating_of(row, "a call" if last is not None and messages[-1].calls else last)
    if must_be_good and rating and not rating[1]:
        raise DataError(
            f"rejected reply: its {rating[0]!r} is {row.fields[rating[0]]!r}. Pass --skip-bad-rows "
            "to learn from the other rows"
        )
    if last is None:
        return None
    if must_be_good and not messages[-1].learned:
        if not (good := [at for at in replies if messages[at].learned]):
            raise DataError(
                "rejected reply: every reply has a weight of 0. Pass --skip-bad-rows to learn "
                "from the other rows"
            )
        row.warn("weight 0", "the last reply has a weight of 0, so the row ends at an earlier one")
        shown = sum(message.parts.count(None) for message in messages[good[-1] :])
        del messages[good[-1] + 1 :], images[max(0, len(images) - shown) :]
    return messages.pop()


def _add_context_and_options(row: Row, messages: list[Message]) -> Options | None:
    """A passage goes before the question. Alpaca's `input` and the options go after it."""
    if not (asked := [message for message in messages if message.role == "user"]):
        return None
    last, passages = asked[-1], []
    for key in row.keys("context"):
        text = any_text(row.use("context", key), f"context {key!r}")
        if plain(key) == "input":
            last.extend(user_message(text))
        elif text and not any(text in message.text for message in messages):
            passages.append(text)
    if passages:
        first = asked[0]
        at = next((n for n, part in enumerate(first.parts) if part and part.strip()), None)
        if at is None:
            first.parts.append("\n\n".join(passages))
        else:
            first.parts[at] = "\n\n".join([*passages, str(first.parts[at]).lstrip()])
    if (options := options_of(row)) is None:
        return None
    if already := options.as_listed_in(last.text):
        return already
    last.parts.append(str(options))
    return options


def _fill_template(row: Row, messages: list[Message]) -> Options | None:
    """Put the question that `data.template` builds into the last turn."""
    keys, pieces, options = tuple(row.fields), [], None
    roles = row.columns.candidates(keys)
    for text, name in row.columns.template:
        found = (matching(keys, name) or roles.get(plain(name), [])) if name else []
        pieces.append(text)
        if name and (plain(name) == "options" or (found and found == roles.get("options"))):
            options = options or options_of(row)
            pieces.append(str(options or ""))
        else:
            pieces += [any_text(row.use("question", key), f"value of {key!r}") for key in found]
    messages[-1].extend(user_message(text_of("".join(pieces), "question")))
    return options
