"""Encoded rows in the cache, written by shard and read by row in any order."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cfr_ray.data.location import Location
from cfr_ray.method import Encoded

if TYPE_CHECKING:
    import pyarrow as pa

ENTRY = np.dtype([(name, np.int64) for name in ("shard", "offset", "size", "length", "targets")])


@dataclass(frozen=True)
class EncodedRows:
    folder: Location
    index: np.ndarray
    """An `ENTRY` per row."""

    def __len__(self) -> int:
        return len(self.index)

    def take(self, positions: Sequence[int]) -> "EncodedRows":
        return EncodedRows(self.folder, self.index[list(positions)])

    def read(self, position: int) -> Encoded:
        import safetensors.torch

        shard, offset, size, length, targets = self.index[position].tolist()
        with (self.folder / f"{shard}.tensors").open() as file:
            places = json.loads(file.read_at(size, offset))
            tensors = {
                name: safetensors.torch.load(file.read_at(*place))["tensor"]
                for name, place in places.items()
            }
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

    def read(self, position: int) -> Encoded:
        for part in self.parts:
            if position < len(part):
                return part.read(position)
            position -= len(part)
        raise IndexError(position)


def write_shard(folder: Location, shard: int, rows: Sequence[Encoded]) -> np.ndarray:
    """Return the rows' index entries. A tensor that rows share is written once."""
    import safetensors.torch

    written: dict[int, tuple[int, int]] = {}
    entries = []
    with (folder / f"{shard}.tensors").create() as file:
        for row in rows:
            for tensor in row.tensors.values():
                if id(tensor) not in written:
                    data = safetensors.torch.save({"tensor": tensor.cpu().contiguous()})
                    written[id(tensor)] = _append(file, data)
            places = {name: written[id(tensor)] for name, tensor in row.tensors.items()}
            size, offset = _append(file, json.dumps(places).encode())
            entries.append((shard, offset, size, row.length, row.targets))
    return np.array(entries, ENTRY)


def _append(file: "pa.NativeFile", data: bytes) -> tuple[int, int]:
    offset = file.tell()
    return file.write(data), offset
