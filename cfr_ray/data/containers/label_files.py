"""Images that each have a label file, beside them or in a twin folder."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from cfr_ray.data.advice import not_questions_and_answers, setting
from cfr_ray.data.containers.base import MAX_ROW_CHARACTERS
from cfr_ray.data.containers.folder_paths import folders_of, suffix_of
from cfr_ray.data.fields.columns import Columns, plain
from cfr_ray.data.fields.values import DECODER, json_text
from cfr_ray.data.location import Location
from cfr_ray.errors import DataError

SUFFIXES = (".json", ".txt", ".xml")
KEY = "label_file"
_SAMPLED = 20
_BOX_LINE = re.compile(r"(?:[A-Za-z_]+ )?(?:-?[\d.]+(?:e-?\d+)?(?:[ \t]+|, ?|$)){5}")
"""How YOLO, KITTI and ICDAR start the line of each box."""
_BOX_MARKUP = re.compile(r'<bndbox>|<polygon>|"shape_type"')
"""Pascal VOC's and LabelMe's."""


def choose_labels(root: Location, twins: dict[str, list[str]], columns: Columns) -> dict[str, str]:
    """Return each image's label file. Files of boxes are no labels, and the rest must be alike."""
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for image, paths in twins.items():
        for path in paths:
            folder = next((f for f in folders_of(path) if f not in folders_of(image)), "")
            groups[folder, suffix_of(path)[1:]][image] = path
    kept = {name: g for name, g in groups.items() if columns.ignored.isdisjoint(map(plain, name))}
    boxes = [name for name in kept if _hold_boxes(root, kept[name], columns)]
    names = [name for name in kept if name not in boxes and name[1] != "xml"]
    examples = {name: next(iter(files.values())) for name, files in kept.items()}
    if boxes and not names:
        raise not_questions_and_answers("detection", f"{examples[boxes[0]]} holds boxes")
    if len(names) > 1:
        choices = []
        for name in names:
            others = [f if f and f != name[0] else s for f, s in names if (f, s) != name]
            advice = setting("ignore", *columns.settings.ignore, *others)
            start = _text(root / examples[name], columns)[:40]
            choices.append(f"{advice} to learn files like {examples[name]} ({start!r})")
        raise DataError(f"several label files for an image: pass {', or '.join(choices)}")
    return kept[names[0]] if names else {}


def label_rows(file: Location, columns: Columns) -> Iterator[dict[str, Any]]:
    """The file's content as an answer or, where it asks its own questions, its rows."""
    text = _text(file, columns)
    if file.suffix != ".json" and not text.startswith("{"):
        yield {KEY: text}
        return
    try:
        value = DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        if file.suffix == ".json":
            raise DataError(f"not valid JSON: {file.name} ({error})") from None
        value = text
    items = value if isinstance(value, list) else [value]
    if items and all(_is_row(item, columns) for item in items):
        yield from items
    elif isinstance(value, list) and columns.settings.lists == "auto":
        yield {KEY: json_text(value, "label file")}
    else:
        yield {KEY: value}


def _is_row(item: Any, columns: Columns) -> bool:
    roles = columns.candidates(tuple(item)) if isinstance(item, dict) else {}
    asks = any(plain(key) != "text" for key in roles.get("question", ()))
    return "turns" in roles or (asks and "answer" in roles)


def _text(file: Location, columns: Columns) -> str:
    encoding = columns.settings.encoding
    try:
        if file.size() > MAX_ROW_CHARACTERS:
            raise DataError(f"row too large: {file.name} is over {MAX_ROW_CHARACTERS >> 20} MiB")
        return file.read().decode(encoding).lstrip("\ufeff").strip()
    except UnicodeError:
        raise DataError(
            f"not {encoding.upper()} text: {file.name}. Save it as UTF-8, or pass "
            f"{setting('encoding', 'cp1252')} or whichever it has, such as utf-16"
        ) from None


def _hold_boxes(root: Location, files: dict[str, str], columns: Columns) -> bool:
    """Judge by the first files that are not empty, since an image may show no object."""

    def texts() -> Iterator[str]:
        for path in files.values():
            try:
                yield _text(root / path, columns)
            except DataError:
                continue  # Reading its row will say what is wrong.

    sampled = [*islice(filter(None, texts()), _SAMPLED)]
    lines = [line.strip() for text in sampled for line in text.splitlines() if line.strip()]
    are_box_lines = bool(lines) and all(map(_BOX_LINE.match, lines))
    return are_box_lines or any(map(_BOX_MARKUP.search, sampled))
