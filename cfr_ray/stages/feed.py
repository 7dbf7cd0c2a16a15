"""Feeding shards to the encoders: a CPU task reads and decodes each, just ahead of its use."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cfr_ray.config.settings import Settings
from cfr_ray.data.sample import Sample
from cfr_ray.data.shards import Shard, decode_images
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context, Result
from cfr_ray.runtime.loaded_model import LoadedModel

OnEncoder = Callable[[LoadedModel, list[Sample]], Result]


def feed(
    context: Context,
    settings: Settings,
    work: Sequence[tuple[Shard, OnEncoder[Result]]],
    *,
    local: bool,
) -> Iterator[tuple[int, Result]]:
    """Call each function on its shard's samples. Yield its index and result, in no set order."""
    return context.executor.stream(settings, list(enumerate(work)), _decode, local=local)


@dataclass(frozen=True)
class _Decoded:
    index: int
    samples: list[Sample]
    function: OnEncoder[Any]

    def run(self, model: LoadedModel) -> tuple[int, Any]:
        return self.index, self.function(model, self.samples)


def _decode(item: tuple[int, tuple[Shard, OnEncoder[Any]]]) -> Iterator[_Decoded]:
    index, (shard, function) = item
    with cache.reachable():
        samples = shard.read()
    yield _Decoded(index, decode_images(samples), function)
