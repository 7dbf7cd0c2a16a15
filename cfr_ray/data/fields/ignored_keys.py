"""Reporting the keys that a row leaves out, with a warning for those that seem to matter."""

import re
from collections.abc import Container, Iterable
from typing import Any

from cfr_ray.data.advice import setting
from cfr_ray.data.fields.columns import plain
from cfr_ray.data.fields.pictures import is_one_image, kind_of_file, pictures_of, source_key
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import (
    FormulaError,
    is_empty,
    is_number,
    parsed,
    refuse_repeated,
    truth,
)
from cfr_ray.data.image_files import ImageFiles
from cfr_ray.data.images import SUFFIXES
from cfr_ray.data.sample import Sample
from cfr_ray.data.splits import HELD_OUT, kind_of, split_name

_REASONING = re.compile("reason|rationale|explanation|think|thought|solution|cot$|^lecture$")
_ANSWER = re.compile("(answers?|target|groundtruth|^gt|^labels?)$")
LABEL_NAMES = re.compile(
    "(label|class|category|intent|target|answer)s?(text|name|str|string|desc|description)s?"
    "|class|classes|category|categories|intent|topic|sentiment|emotion"
)
_NAME = re.compile(r"\w[\w ./-]{0,60}")
_REGION = re.compile("box|region|polygon|points?$|objects")
_PROSE = re.compile(r"\S\s+\S+\s+\S+\s+\S|\s\S+[.?!:]$|[。？！，]")


def report_ignored(row: Row, sample: Sample, files: ImageFiles) -> None:
    if not sample.images:
        _report_named_files(row, files)
    if not (unused := row.unused()):
        return
    spare = row.spare()
    for key in unused:
        row.usage.leave_out(key, has_value=not is_empty(row.fields[key]))
    for key in spare:
        if key not in row.usage.notes and (text := _advice(row, key, sample, files)):
            row.warn(key, f"{key!r} is ignored, and {text}")


def _report_named_files(row: Row, files: ImageFiles) -> None:
    """An id may be an image's name. The disk is asked once for each key, and not for each row."""
    if row.usage.looked_up.issuperset(row.fields):
        return
    names = [*row.spare(), *(key for key in row.usage.used.get("id", ()) if key in row.fields)]
    for key in (key for key in names if key not in row.usage.looked_up):
        value = row.fields[key]
        is_name = isinstance(value, str | int) and _NAME.fullmatch(str(value))
        if is_name and plain(key) not in row.columns.ignored and (file := files.locate(str(value))):
            use = f"Pass {setting('columns.image', key)} to show it to the model"
            advice = use if file.suffix in ("", *SUFFIXES) else "Only images can be shown"
            row.warn(key, f"{key!r} names the file {file.name}, which is not read. {advice}")
    row.usage.looked_up.update(row.fields)


def report_inner(row: Row, outer: str, fields: dict[str, Any], keys: Iterable[str]) -> None:
    """The same for keys within a turn or a part."""
    refuse_repeated(fields)
    for key in keys:
        if not is_empty(value := fields[key]):
            name = f"{outer}.{key}"
            row.usage.leave_out(name, has_value=True)
            if row.columns.ignored.isdisjoint({plain(key), plain(name)}):
                if _REASONING.search(plain(key)):
                    row.warn(name, f"{name!r} is left out. To learn it, write it into the reply")
                elif _is_prose(value) or is_number(value):
                    row.warn(name, f"{name!r} is ignored. To use it, write it into the question")


def list_inner(row: Row, outer: str, fields: dict[str, Any], used: Container[str | None]) -> None:
    """List an inner object's other keys as ignored, with no warning."""
    refuse_repeated(fields)
    for key, value in fields.items():
        if key not in used and not is_empty(value):
            row.usage.leave_out(f"{outer}.{key}", has_value=True)


def report_image(row: Row, outer: str, value: Any) -> None:
    """Report what stands beside the images in this value, at any depth."""
    if isinstance(value, str):
        value = parsed(value) if value[:1] in ("[", "{") else None
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            continue
        if kind_of_file(item) and not is_one_image(item):
            used = [key for key in item if kind_of_file(item[key]) == "image"]
            report_inner(row, outer, item, [key for key in item if key not in used])
        else:
            used = [source_key(item) or ""]
            list_inner(row, outer, item, {*used, "type", *["path"] * (used == ["bytes"])})
        for key in used:
            report_image(row, f"{outer}.{key}", item.get(key))


def _advice(row: Row, key: str, sample: Sample, files: ImageFiles) -> str | None:
    name, value = plain(key), parsed(row.fields[key])
    if isinstance(value, FormulaError):
        return f"holds the error {value}. Pass {row.ignoring(key)} if that does not matter"
    if name.startswith("rejected") or (isinstance(value, str) and _is_in(value.strip(), sample)):
        return None
    if (kind := kind_of_file(value)) is not None:
        shown = {picture.data or picture.uri for picture in sample.images}
        found = {p.data or files.locate(p.name) for p in pictures_of(value) if kind == "image"}
        if not {f if isinstance(f, bytes) else str(f) for f in found if f} - shown:
            return None
        return f"holds an image. Pass {_adding(row, 'image', key)} to show it to the model too"
    flag = split_name(key) if name.startswith("is") and truth(value) else None
    if kind_of(value) in HELD_OUT or (flag and flag.kind in HELD_OUT):
        return f"may mark test rows. Pass {setting('columns.split', key)} to hold them out"
    if _REASONING.search(name):
        use = setting("columns.answer", key)
        return f"reasoning is not learned. Pass {use} to learn it in place of the answer"
    if name == "weight":
        return "every row counts the same. Only a weight of 0 is followed"
    if LABEL_NAMES.fullmatch(name) and _names_the_number(value, sample):
        use = setting("columns.answer", key)
        return f"may name the number that is learned. Pass {use} to learn the name instead"
    if _ANSWER.search(name) and sample.answers:
        if isinstance(value, list) or str(value).strip() in sample.answers:
            return None
        return f"may be the answer. Pass {setting('columns.answer', key)} to learn it instead"
    if isinstance(value, list) and all(map(_is_exchange, value)):
        return f"may be earlier turns. Pass {setting('columns.history', key)} to use it"
    if _are_options(value, sample):
        return f"may be the options. Pass {_in_question(row, 'options', key)} to show them"
    if "system" in name or "persona" in name:
        return f"may be a system prompt. Pass {setting('columns.system', key)} to use it"
    if (
        _is_prose(value)
        or _REGION.search(name)
        or key in row.keys("context") + row.keys("question")
    ):
        return f"may belong to the question. Pass {_in_question(row, 'context', key)} to add it"
    return None


def _is_in(text: str, sample: Sample) -> bool:
    """Whether it only repeats the row, or the row is only a part of it."""
    if text in (sample.question, *sample.answers):
        return True
    if len(text) > 12 and any(text in turn.text for turn in sample.turns):
        return True
    pieces = (sample.question[:40].partition("\n")[0], *sample.answers[:1])
    return len(pieces[0]) > 12 and all(piece in text for piece in pieces)


def _names_the_number(value: Any, sample: Sample) -> bool:
    name = value[0] if isinstance(value, list) else value
    is_numbered = bool(sample.answers) and sample.answers[0].replace(", ", "").isdigit()
    return is_numbered and type(name) is str and not name.strip().isdigit()


def _is_prose(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_prose, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_PROSE.search(value[:500].strip()))


def _is_exchange(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)


def _are_options(value: Any, sample: Sample) -> bool:
    if not isinstance(value, list) or len(value) < 2 or not all(type(v) is str for v in value):
        return False
    return any(answer in value or len(answer) == 1 for answer in sample.answers)


def _adding(row: Row, role: str, key: str) -> str:
    used = [each for each in row.usage.used.get(role, ()) if each in row.fields]
    return setting(f"columns.{role}", *used, key)


def _in_question(row: Row, role: str, key: str) -> str:
    if template := row.settings.template:
        return setting("template", f"{template}\n{{{key}}}".replace("\n", "\\n"))
    return _adding(row, role, key)
