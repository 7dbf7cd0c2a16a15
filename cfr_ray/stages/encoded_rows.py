"""Encoded rows in the cache, written by shard and read by row in any order."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.images import Picture
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample

if TYPE_CHECKING:
    import pyarrow as pa

ENTRY = np.dtype([(name, np.int64) for name in ("shard", "offset", "size", "length", "targets")])
_SAMPLE = "sample"


@dataclass(frozen=True)
class EncodedRows:
    folder: Location
    index: np.ndarray
    """An `ENTRY` per row."""

    def __len__(self) -> int:
        return len(self.index)

    def take(self, positions: Sequence[int]) -> "EncodedRows":
        return EncodedRows(self.folder, self.index[list(positions)])

    def read(self, position: int) -> Encoded | Sample:
        import safetensors.torch

        shard, offset, size, length, targets = self.index[position].tolist()
        with (self.folder / f"{shard}.tensors").open() as file:
            places = json.loads(file.read_at(size, offset))
            parts = {name: file.read_at(*place) for name, place in places.items()}
        if _SAMPLE in parts:
            sample: Sample = pickle.loads(parts.pop(_SAMPLE))
            return replace(sample, images=tuple(map(pickle.loads, parts.values())))
        tensors = {name: safetensors.torch.load(data)["tensor"] for name, data in parts.items()}
        return Encoded(tensors, length=length, targets=targets)


@dataclass(frozen=True)
class JoinedRows:
    """The rows of several domains, one after another."""

    parts: tuple[EncodedRows, ...]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def index(self) -> np.ndarray:
        return np.concatenate([part.index for part in self.parts])

    def read(self, position: int) -> Encoded | Sample:
        for part in self.parts:
            if position < len(part):
                return part.read(position)
            position -= len(part)
        raise IndexError(position)


def write_shard(
    folder: Location, shard: int, rows: Sequence[Encoded], instead: Sequence[Sample] | None = None
) -> np.ndarray:
    """Return the rows' index entries. A tensor or image that rows share is written once."""
    contents = [*map(_parts_of, instead)] if instead else [row.tensors for row in rows]
    dump = _dump_part if instead else _dump_tensor
    written: dict[int, tuple[int, int]] = {}
    entries = []
    with (folder / f"{shard}.tensors").create() as file:
        for row, parts in zip(rows, contents, strict=True):
            for part in parts.values():
                if id(part) not in written:
                    written[id(part)] = _append(file, dump(part))
            places = {name: written[id(part)] for name, part in parts.items()}
            size, offset = _append(file, json.dumps(places).encode())
            entries.append((shard, offset, size, row.length, row.targets))
    return np.array(entries, ENTRY)


def _parts_of(sample: Sample) -> dict[str, Any]:
    images = {str(index): picture for index, picture in enumerate(sample.images)}
    return {_SAMPLE: replace(sample, images=()), **images}


def _dump_part(part: Sample | Picture) -> bytes:
    return pickle.dumps(replace(part, decoded=None) if isinstance(part, Picture) else part)


def _dump_tensor(tensor: Any) -> bytes:
    import safetensors.torch

    return safetensors.torch.save({"tensor": tensor.cpu().contiguous()})


def _append(file: "pa.NativeFile", data: bytes) -> tuple[int, int]:
    offset = file.tell()
    return file.write(data), offset
