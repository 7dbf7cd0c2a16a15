"""A row after the frozen backbone has seen it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np
    import torch

    from cfr_ray.data.sample import Sample


@dataclass
class Encoded:
    tensors: dict[str, torch.Tensor]
    """What training and answering start from."""
    features: dict[str, np.ndarray] = field(default_factory=dict)
    """A vector per view. A row without images has no `image` view."""
    length: int = 1
    """The row's cost in a batch."""
    targets: int = 1
    """The number of terms that the row adds to the loss."""
    pooling_seconds: float = 0.0
    """What the features cost beyond encoding the images."""
    past: Any = None
    """For a method's own use, from `encode` until the answer starts."""
    images: tuple[tuple[bytes, int], ...] = ()
    """Where they are known: each image's digest, and the number of tokens that stand for it."""
    unseen: dict[bytes, Any] = field(default_factory=dict)
    """By digest, the pixels of the images that have not been through the vision tower yet."""
    raw: bool = False
    """As in `Sample`, like `cache_salt`."""
    cache_salt: str = ""


class RowReader(Protocol):
    """Encoded rows, read by position."""

    @property
    def index(self) -> np.ndarray:
        """Per row, at least its `length` and `targets`."""

    def __len__(self) -> int: ...

    def read(self, position: int) -> Encoded | Sample:
        """A row for which the cache had no room comes as its sample, to be encoded again."""
