"""The vision tower's output for recent images, so that a chat's image goes through it once."""

from collections.abc import Mapping, Sequence
from itertools import islice

from cfr_ray.data.encoded import Encoded
from cfr_ray.models.backbone import Backbone, Pixels
from cfr_ray.models.families.family import Seen
from cfr_ray.models.language_model import image_tensors, images_of

_KEPT_BYTES = 2**27


class SeenImages:
    def __init__(self, backbone: Backbone, batch_size: int) -> None:
        self._backbone, self._batch_size = backbone, batch_size
        self._kept: dict[bytes, Seen] = {}
        """The longest unused first."""
        self._bytes = 0

    def see(self, images: Mapping[bytes, Pixels]) -> dict[bytes, Seen]:
        found = {digest: self._kept[digest] for digest in images if digest in self._kept}
        lacking = (digest for digest in images if digest not in found)
        while batch := [*islice(lacking, self._batch_size)]:
            outputs = self._backbone.see([images[digest] for digest in batch])
            found |= dict(zip(batch, map(_own_copy, outputs), strict=True))
        for digest, output in found.items():
            self._bytes += _size(output) * (self._kept.pop(digest, None) is None)
            self._kept[digest] = output
        while self._bytes > _KEPT_BYTES:
            self._bytes -= _size(self._kept.pop(next(iter(self._kept))))
        return found

    def complete(self, rows: Sequence[Encoded]) -> None:
        """Give tokenised rows their images."""
        seen = self.see({d: pixels for row in rows for d, pixels in row.unseen.items()})
        for row in (row for row in rows if row.unseen):
            row.tensors |= image_tensors([seen[digest] for digest, _ in row.images])
            row.unseen = {}

    def cost(self, row: Encoded) -> int:
        """The tower's work for a row, in tokens of a prompt: what it did, or still has to do."""
        patches = sum(image["patches"][..., 0].numel() for image in images_of(row.tensors))
        unseen = (
            pixels.inputs for digest, pixels in row.unseen.items() if digest not in self._kept
        )
        patches += sum(map(self._backbone.family.patches, unseen))
        return int(patches * self._backbone.tokens_per_patch) if patches else 0


def _own_copy(image: Seen) -> Seen:
    """A view would keep its whole batch alive."""
    return {key: each.clone() for key, each in image.items()}


def _size(image: Seen) -> int:
    return sum(each.nbytes for each in image.values())
