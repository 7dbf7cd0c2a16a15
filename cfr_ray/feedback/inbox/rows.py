"""A case as a row of training data, in JSON and in a spreadsheet."""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from cfr_ray.data import sample
from cfr_ray.data.call_text import OPENING, calls_in
from cfr_ray.data.fields.values import text_of
from cfr_ray.data.messages import message_of
from cfr_ray.errors import DataError
from cfr_ray.feedback.inbox.cases import Case
from cfr_ray.feedback.log.lines import Call, LoggedRequest, Turn

Json = dict[str, Any]
_LONGEST_CELL = 32_767
_WIDTHS = {"question": 80, "answer": 30, "image": 20, "messages": 20, "tools": 20, "id": 45}


def row_of(case: Case) -> Json:
    """A lone question stays one. Anything else is a conversation in OpenAI's form."""
    request, answer = case.request, case.answer or ""
    row: Json = {"id": f"{request.id}#{request.index}" if request.index else request.id}
    calls = tuple(Call(**asdict(call)) for call in calls_in(answer))
    texts = [part for turn in request.turns for part in turn.parts if part is not None]
    if len(request.turns) == len(texts) == 1 and not (request.tools or calls):
        paths = _paths(request)
        images = {"image": paths[0] if len(paths) == 1 else paths} if paths else {}
        return row | images | {"question": texts[0], "answer": answer}
    paths_left = iter(_paths(request))
    # Earlier replies are context. Nobody has checked them, so they are not learned.
    row["messages"] = [
        _message(turn, paths_left) | ({"weight": 0} if turn.role == "assistant" else {})
        for turn in request.turns
    ]
    row |= {"tools": [*map(json.loads, request.tools)]} if request.tools else {}
    if not calls:
        return row | {"answer": answer}
    reply = Turn(role="assistant", parts=(answer.partition(OPENING)[0].strip(),), calls=calls)
    row["messages"].append(_message(reply, paths_left))
    return row


def spreadsheet(cases: Sequence[Case]) -> bytes:
    """An xlsx workbook whose cells are all text, so that `=A1` and `007` stay as they are.

    Raises DataError for a text that no cell can hold.
    """
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    rows = [*map(_cells, cases)]
    names = [name for name in _WIDTHS if name == "answer" or any(row.get(name) for row in rows)]
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.append(names)
    sheet.freeze_panes = "A2"
    for column, name in enumerate(names, 1):
        sheet.column_dimensions[sheet.cell(1, column).column_letter].width = _WIDTHS[name]
        for number, row in enumerate(rows, 2):
            cell, text = sheet.cell(number, column), row.get(name, "")
            if len(text.encode("utf-16-le")) > 2 * _LONGEST_CELL:
                raise DataError(f"{row['id']} has over {_LONGEST_CELL:,} characters")
            if ILLEGAL_CHARACTERS_RE.search(text) or "\ufffe" in text or "\uffff" in text:
                raise DataError(f"{row['id']} has a control character")
            cell.number_format = "@"
            if text:
                cell.value, cell.data_type, cell.quotePrefix = text, "s", True
            if name == "image" and text:
                cell.hyperlink = f"../{_paths(cases[number - 2].request)[0]}"
    book.save(file := io.BytesIO())
    return file.getvalue()


def _cells(case: Case) -> dict[str, str]:
    """A conversation's question and images are repeated beside it, for whoever fills it in."""
    paths = _paths(case.request)
    shown = {
        "question": text_of(case.request.question, "question"),
        "image": paths[0] if len(paths) == 1 else paths or "",
    }
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in (row_of(case) | shown).items()
    }


def _paths(request: LoggedRequest) -> list[str]:
    return [f"images/{name}" for name in request.images]


def _message(turn: Turn, paths: Iterator[str]) -> Json:
    calls = tuple(sample.ToolCall(**dict(call)) for call in turn.calls)
    return message_of(sample.Turn(turn.role, turn.parts, calls=calls, call_id=turn.call_id), paths)
