"""The files under a folder of images, and which of them belong together."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from cfr_ray.data.location import Location

IMAGE_FOLDER = re.compile(r"(jpeg|png|raw)?[ _-]?(images?|imgs?)|leftimg8bit", re.IGNORECASE)
"""Names that say what a folder holds, and so are no class."""
_MASK_FOLDER = re.compile(r"mask|seg|annot|label|^gt|ground.?truth|trimap", re.IGNORECASE)
_MASK_ENDING = re.compile(r"[ _-](mask|seg|segmentation|gt)(_\d+)?$", re.IGNORECASE)


def paths_under(root: Location) -> Iterator[str]:
    pending = [root]
    while pending:
        files, folders = pending.pop().entries()
        pending += reversed(folders)
        yield from (file.path.removeprefix(f"{root.path}/") for file in files)


def suffix_of(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def folders_of(path: str) -> list[str]:
    return path.split("/")[:-1]


def twins(images: Sequence[str], others: Iterable[str]) -> dict[str, list[str]]:
    """For each image that has any, the other files of its name: beside it, or in a twin folder."""
    if not (others := list(others)):
        return {}
    known = {*images, *map(_without_suffix, images)}
    by_key: dict[str, list[str]] = defaultdict(list)
    for path in others:
        stem = _without_suffix(path).removesuffix(".gt")  # As Tesseract names them.
        for key in [f"/{stem}"] if stem in known else _twin_keys(stem):
            by_key[key].append(path)
    found = {}
    for image in images:
        stem = _without_suffix(image)
        keys = [f"/{stem}", f"/{image}", *_twin_keys(stem), *_twin_keys(image)]
        if paths := [path for key in keys for path in by_key.get(key, ())]:
            found[image] = list(dict.fromkeys(paths))
    return found


def masks_among(images: Sequence[str]) -> set[str]:
    """The masks, such as `a_mask.png` beside `a.png`, or `masks/a.png` beside `images/a.png`."""
    masks = {path for path in images if _MASK_ENDING.search(_without_suffix(path))}
    if masks:
        stems = {*map(_without_suffix, images)}
        masks = {path for path in masks if _masked_stem(path) in stems}
    folders = {*map(posixpath.dirname, images)}
    plain = {each for each in folders if any(map(IMAGE_FOLDER.fullmatch, each.split("/")))}
    marked = {each for each in folders - plain if _MASK_FOLDER.search(each)}
    if plain and marked:
        originals = (_without_suffix(path) for path in images if posixpath.dirname(path) in plain)
        keys = {key for stem in originals for key in _twin_keys(stem)}
        candidates = (path for path in images if posixpath.dirname(path) in marked)
        masks |= {p for p in candidates if not keys.isdisjoint(_twin_keys(_masked_stem(p)))}
    return masks


def _without_suffix(path: str) -> str:
    return posixpath.splitext(path)[0]


def _masked_stem(path: str) -> str:
    return _MASK_ENDING.sub("", _without_suffix(path))


def _twin_keys(path: str) -> list[str]:
    """The path, and the path without each of its folders in turn. Twins share one of these."""
    parts = path.split("/")
    return [path, *("/".join(parts[:at] + parts[at + 1 :]) for at in range(len(parts) - 1))]
