"""What is done about an image processor that keeps only an image's middle square."""

from typing import Any

from PIL import Image, ImageOps

_KEPT_ASPECT = 16
_LARGEST_SQUARE = 2048


def without_unseen_ends(image: Image.Image, processor: Any) -> Image.Image:
    """CLIP's processor would enlarge all of a thin image, and then drop most of it."""
    size = getattr(processor, "size", None) or {}
    crops = getattr(processor, "do_center_crop", False) and size.get("shortest_edge")
    tiles = getattr(processor, "image_grid_pinpoints", None)
    cut = (max(image.size) - _KEPT_ASPECT * min(image.size)) // 2
    if cut <= 0 or not crops or tiles:
        return image
    x, y = (cut, 0) if image.width > image.height else (0, cut)
    return image.crop((x, y, image.width - x, image.height - y))


def padded(image: Image.Image, processor: Any) -> Image.Image:
    """In the middle of a square of the processor's mean colour, as LLaVA 1.5 was trained."""
    if max(image.size) > _LARGEST_SQUARE:
        image = ImageOps.contain(image, (_LARGEST_SQUARE, _LARGEST_SQUARE))
    side, colour = max(image.size), tuple(int(255 * each) for each in processor.image_mean)
    square = Image.new("RGB", (side, side), colour)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square
