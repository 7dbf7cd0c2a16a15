"""A shard: the rows that one task reads and decodes, and one encoder then takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from cfr_ray.data.image_files import read_image
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Sample
from cfr_ray.data.sample_blocks import StoredSamples

MAX_DECODED_PIXELS = 2**26
"""Per shard: 200 MB. Images beyond this travel as their files, and the encoder decodes them."""


@dataclass(frozen=True, eq=False)
class Shard:
    positions: np.ndarray
    """Of its samples among the rows that it was cut from."""
    samples: StoredSamples
    images: int
    """How many distinct images it has."""

    def __len__(self) -> int:
        return len(self.positions)

    def read(self) -> list[Sample]:
        """The samples with their images' files. An image that rows share is read once."""
        read = cache(read_image)
        return [replace(s, images=tuple(map(read, s.images))) for s in self.samples.read()]


def decode_images(samples: Sequence[Sample]) -> list[Sample]:
    room = MAX_DECODED_PIXELS

    @cache
    def decoded(picture: Picture) -> Picture:
        nonlocal room
        width, height = picture.size or (0, 0)
        if width * height > room:
            return picture
        room -= width * height
        return replace(picture, decoded=picture.load())

    return [replace(sample, images=tuple(map(decoded, sample.images))) for sample in samples]
