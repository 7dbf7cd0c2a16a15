"""A folder of images, whose answers are their folders' names or are in label files."""

import posixpath
from collections.abc import Iterator
from typing import Any

from cfr_ray.data.advice import not_questions_and_answers, setting
from cfr_ray.data.containers import label_files
from cfr_ray.data.containers.base import Notice, Numbered, Unread
from cfr_ray.data.containers.folder_paths import (
    IMAGE_FOLDER,
    folders_of,
    masks_among,
    paths_under,
    suffix_of,
    twins,
)
from cfr_ray.data.fields.columns import Columns, plain
from cfr_ray.data.fields.missing import NO_ANSWER
from cfr_ray.data.images import SUFFIXES
from cfr_ray.data.location import Location
from cfr_ray.data.splits import kind_of
from cfr_ray.errors import DataError

COLUMNS = {"image": "file"}
ANSWER_KEYS = ("folder", label_files.KEY)


def folder_rows(
    root: Location, columns: Columns, *, answer: str, needs_answers: bool
) -> Iterator[Numbered]:
    """A row for each image. `answer` is the value of `data.columns.answer`, or empty."""
    images: list[str] = []
    others: list[str] = []
    for path in paths_under(root):
        (images if suffix_of(path) in SUFFIXES else others).append(path)
    if masks := masks_among(images):
        images = [path for path in images if path not in masks]
        _refuse_masks(min(masks), images, columns)
        yield from ((0, Unread("masks", path)) for path in sorted(masks))

    paired = twins(images, (path for path in others if suffix_of(path) in label_files.SUFFIXES))
    classes, are_common = _classes(images), 2 * len(paired) >= len(images)
    labels: dict[str, str] = {}
    is_chosen = plain(answer) == plain(label_files.KEY)
    if plain(answer) == "folder":
        paired = {}
    if is_chosen or not classes or (len(classes) == 1 and are_common):
        labels = label_files.choose_labels(root, paired, columns)
    elif paired and are_common:
        example, advice = next(iter(paired.values()))[0], setting("columns.answer", label_files.KEY)
        text = f"the folders are the answers. Pass {advice} to learn files like {example} instead"
        yield 0, Notice(text)

    used = {*labels.values()}
    what = (
        "files that are neither an image nor its label" if labels else "files that are not images"
    )
    yield from ((0, Unread(what, path)) for path in others if path not in used)
    rows = _labelled_rows(root, images, labels, columns) if labels else _class_rows(images)
    for number, row in rows:
        if isinstance(row, DataError) and str(row).startswith(NO_ANSWER) and not needs_answers:
            row = _fields(path := images[int(number) - 1], folders_of(path))
        yield number, row


def _classes(images: list[str]) -> set[str]:
    """The top folders that may be classes."""
    tops = {path.partition("/")[0] for path in images if "/" in path}
    return {top for top in tops if not (IMAGE_FOLDER.fullmatch(top) or kind_of(top))}


def _refuse_masks(mask: str, images: list[str], columns: Columns) -> None:
    evidence = f"{mask} is the mask of another image"
    if len(_classes(images)) < 2:
        raise not_questions_and_answers("segmentation", evidence)
    if columns.ignored.isdisjoint({"mask", "masks"}):
        advice = setting("ignore", *columns.settings.ignore, "masks")
        raise DataError(
            f"segmentation set: {evidence}. Pass {advice} to learn the class folders without masks"
        )


def _class_rows(images: list[str]) -> Iterator[Numbered]:
    """An image's answer is the name of its top folder."""
    for folder in dict.fromkeys(map(posixpath.dirname, images)):
        inner = folder.split("/")[1:]
        if not all(kind_of(name) or IMAGE_FOLDER.fullmatch(name) for name in inner):
            yield 0, Unread("names of folders inside a class (the top one is the answer)", folder)
    for number, path in enumerate(images, 1):
        if folders := folders_of(path):
            yield number, _fields(path, folders[1:]) | {"folder": folders[0]}
        else:
            message = f"{NO_ANSWER}: {path} is in no class folder, and has no label file"
            yield number, DataError(message)


def _labelled_rows(
    root: Location, images: list[str], labels: dict[str, str], columns: Columns
) -> Iterator[Numbered]:
    for number, path in enumerate(images, 1):
        try:
            if path not in labels:
                raise DataError(f"{NO_ANSWER}: {path} has no label file")
            for label in label_files.label_rows(root / labels[path], columns):
                if label == {label_files.KEY: ""}:
                    raise DataError(f"{NO_ANSWER}: {labels[path]} is empty")
                yield number, _fields(path, folders_of(path)) | label | {"file": path}
        except DataError as error:
            yield number, error
        except RecursionError:
            yield number, DataError(f"not valid JSON: {labels[path]} is nested too deeply")


def _fields(path: str, folders: list[str]) -> dict[str, Any]:
    splits = [*filter(kind_of, folders)]
    return {"id": path, "file": path} | ({"split": splits[-1]} if splits else {})
