"""Feeding shards to the encoders: a CPU task reads and decodes each, just ahead of its use."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from cfr_ray.config.settings import Settings
from cfr_ray.data.sample import Sample
from cfr_ray.data.shards import Shard, decode_images
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context, Result, Size
from cfr_ray.runtime.loaded_model import LoadedModel

OnEncoder = Callable[[LoadedModel, list[Sample]], Result]


def feed(
    context: Context,
    settings: Settings,
    work: Sequence[tuple[Shard, OnEncoder[Result]]],
    *,
    local: bool,
    trains: bool = False,
) -> Iterator[tuple[int, Result]]:
    """Call each function on its shard's samples. Yield its index and result, in no set order."""
    if not work:
        return iter(())
    shards = [shard for shard, _ in work]
    size = Size(sum(map(len, shards)), sum(shard.images for shard in shards), trains)
    executor, units = context.executor.sized(settings, size), [*starmap(_Unread, enumerate(work))]
    if not size.images:  # Text needs no decoding, so the encoders read it themselves.
        return executor.stream(settings, units)
    return executor.stream(settings, units, _decode, local=local)


@dataclass(frozen=True)
class _Decoded:
    index: int
    samples: list[Sample]
    function: OnEncoder[Any]

    def run(self, model: LoadedModel) -> tuple[int, Any]:
        return self.index, self.function(model, self.samples)


@dataclass(frozen=True)
class _Unread:
    index: int
    work: tuple[Shard, OnEncoder[Any]]

    def run(self, model: LoadedModel) -> tuple[int, Any]:
        return next(_decode(self)).run(model)


def _decode(unit: _Unread) -> Iterator[_Decoded]:
    shard, function = unit.work
    with cache.reachable():
        samples = shard.read()
    yield _Decoded(unit.index, decode_images(samples), function)
