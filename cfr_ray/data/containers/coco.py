"""COCO's annotation files, which list the images apart from what is said of them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from cfr_ray.data.advice import not_questions_and_answers
from cfr_ray.errors import DataError

_REGIONS = ("bbox", "segmentation", "keypoints", "segments_info")


def coco_rows(whole: dict[str, Any]) -> Iterator[dict[str, Any] | DataError] | None:
    """A row for each image, whose captions are its accepted answers. None for any other file."""
    images, annotations = whole.get("images"), whole.get("annotations")
    if not (images and _all_have(images, "id") and _all_have(annotations, "image_id")):
        return None
    assert isinstance(annotations, list)
    if annotations and "caption" not in annotations[0]:
        if region := next((key for key in _REGIONS if key in annotations[0]), None):
            raise not_questions_and_answers("detection", f"COCO's annotations hold {region!r}")
        return None
    others = dict.fromkeys(key for key in whole if key not in ("images", "annotations"))
    return _joined(images, annotations, others)


def _all_have(items: Any, key: str) -> bool:
    return isinstance(items, list) and all(isinstance(i, dict) and key in i for i in items)


def _joined(
    images: list[dict[str, Any]], annotations: list[dict[str, Any]], others: dict[str, None]
) -> Iterator[dict[str, Any] | DataError]:
    captions: dict[str, list[Any]] = defaultdict(list)
    for annotation in annotations:
        captions[str(annotation["image_id"])].append(annotation.get("caption"))
        unread = (key for key in annotation if key not in ("image_id", "caption"))
        others |= dict.fromkeys(f"annotations.{key}" for key in unread)
    for image in images:
        yield others | image | {"answers": captions.get(str(image["id"]), [])}
    for unknown in sorted(captions.keys() - {str(image["id"]) for image in images}):
        yield DataError(f"image not found: a caption has the image_id {unknown}, and no image does")
