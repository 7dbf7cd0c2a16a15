"""A sample as a request to the teacher and, with its answer, as a row that `learn` takes."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from cfr_ray.data.image_files import read_image
from cfr_ray.data.image_uris import data_uri
from cfr_ray.data.images import Picture
from cfr_ray.data.messages import message_of
from cfr_ray.data.sample import MARKER, Sample, Turn
from cfr_ray.report.row_file import one_or_all

Json = dict[str, Any]


def request_of(sample: Sample, system: str | None, response_format: Json | None) -> Json:
    """`system` comes before any system prompt of the row's own."""
    turns = _with_call_ids(sample.turns)
    if system and turns[0].role == "system":
        turns[0] = Turn.of("system", [system, *turns[0].parts])
    elif system:
        turns.insert(0, Turn.of("system", [system]))
    urls = map(_inline, sample.images)
    body: Json = {"messages": [message_of(turn, urls) for turn in turns]}
    body |= {"tools": [*map(json.loads, sample.tools)]} if sample.tools else {}
    return body | ({"response_format": response_format} if response_format else {})


def row_of(sample: Sample, reply: Turn | None, folder: Path) -> Json:
    """Return the row for a file in `folder`. With no `reply`, it has the sample's own answer."""
    row: Json = {"id": sample.id}
    paths = [_reference(picture, folder) for picture in sample.images]
    answer = reply.text if reply else one_or_all(sample.answers)
    reply = reply or sample.reply
    calls = reply.calls if reply else ()
    parts = sample.turns[0].parts
    is_lone = len(sample.turns) == 1 and len(parts) - parts.count(None) == 1
    if is_lone and not (sample.tools or calls or MARKER in sample.question):
        images = {"image": paths[0] if len(paths) == 1 else paths} if paths else {}
        return row | images | {"question": sample.question, "answer": answer}
    urls = iter(paths)
    row["messages"] = [
        message_of(turn, urls) | ({} if turn.learned else {"weight": 0}) for turn in sample.turns
    ]
    row |= {"tools": [*map(json.loads, sample.tools)]} if sample.tools else {}
    if reply and calls:
        row["messages"].append(message_of(reply, urls))
        return row
    return row | {"answer": answer}


def _with_call_ids(turns: tuple[Turn, ...]) -> list[Turn]:
    """An API needs the ids that a data file may lack. Results then follow their calls' order."""
    named, waiting = [], list[str]()
    for at, turn in enumerate(turns):
        calls = [replace(c, id=c.id or f"call_{at}_{n}") for n, c in enumerate(turn.calls)]
        waiting = [call.id for call in calls] or waiting
        if turn.role == "tool" and not turn.call_id and waiting:
            turn = replace(turn, call_id=waiting.pop(0))
        named.append(replace(turn, calls=tuple(calls)))
    return named


def _inline(picture: Picture) -> str:
    picture = read_image(picture)
    return data_uri(picture, picture.load())


def _reference(picture: Picture, folder: Path) -> str:
    """Return the image's path or URI or, if it is no file of its own, the image itself."""
    if picture.uri is None or picture.span or picture.page is not None:
        return _inline(picture)
    is_within = Path(picture.uri).is_relative_to(folder)
    return os.path.relpath(picture.uri, folder) if is_within else picture.uri
