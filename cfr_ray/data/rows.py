"""Checked samples, kept on disk so that memory does not grow with their text or pixels."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cfr_ray.data.image_files import read_image
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Sample

Shard = list[tuple[int, Sample]]
"""Samples with their images read, each with its index among the rows."""

_SHARD_ROWS = 128
_SHARD_IMAGES = 32


def _hash(*pieces: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(pieces).encode()).digest()[:8])


class Spool:
    """Append-only. Its file has no name, so not even a killed process leaves it behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("Q", [0])
        self.prompts = array("Q")
        """Per row, a hash of its turns and images."""
        self.answers = array("Q")
        self.subjects = array("Q")
        """Per row, a hash of its first image, or of its prompt if it has none."""
        self.image_counts = array("B")
        self._same_group: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.prompts)

    def add(self, sample: Sample, digests: Sequence[bytes]) -> None:
        self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(sample)))
        self.prompts.append(_hash([(turn.role, turn.parts) for turn in sample.turns], digests))
        self.answers.append(_hash(sample.answers))
        self.image_counts.append(len(digests))
        subjects = [int.from_bytes(digest[:8]) for digest in digests] or [self.prompts[-1]]
        self.subjects.append(subjects[0])
        for other in subjects[1:]:
            low, high = sorted((self.group(subjects[0]), self.group(other)))
            if low != high:
                self._same_group[high] = low

    def get(self, index: int) -> Sample:
        self._file.flush()
        start, end = self._ends[index : index + 2]
        sample: Sample = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return sample

    def group(self, subject: int) -> int:
        """One number for all subjects that rows with several images tie together."""
        parents = self._same_group
        while (parent := parents.get(subject)) is not None:
            parents[subject] = parents.get(parent, parent)
            subject = parent
        return subject


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of a spool's samples, in file order."""

    spool: Spool
    indices: np.ndarray

    @classmethod
    def of(cls, spool: Spool) -> "Rows":
        return cls(spool, np.arange(len(spool)))

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        """The samples, without the bytes of image files."""
        return (self.spool.get(index) for index in self.indices)

    @property
    def prompts(self) -> np.ndarray:
        return self._column(self.spool.prompts)

    @property
    def answers(self) -> np.ndarray:
        return self._column(self.spool.answers)

    @property
    def subjects(self) -> np.ndarray:
        return self._column(self.spool.subjects)

    @property
    def has_images(self) -> bool:
        return bool(self._column(self.spool.image_counts).any())

    @property
    def distinct_images(self) -> int:
        """Rows with the same first image are taken to share the others too."""
        first = np.unique(self.subjects, return_index=True)[1]
        return int(self._column(self.spool.image_counts)[first].sum())

    @property
    def checksum(self) -> str:
        """Of what the rows say and show, whatever their file's format or place."""
        content = np.stack([self.prompts, self.answers]).astype("<u8")
        return hashlib.sha256(content.tobytes()).hexdigest()

    def take(self, positions: Sequence[int] | np.ndarray) -> "Rows":
        return Rows(self.spool, self.indices[positions])

    def hold_out(self, share: float) -> tuple["Rows", "Rows"]:
        """Split off about this share. Rows of one image, or of one prompt, stay together."""
        subjects = self.subjects.tolist()
        groups = np.array([self.spool.group(subject) for subject in subjects], np.uint64)
        keys, sizes = np.unique(groups, return_counts=True)  # Hashes sort in no meaningful order.
        count = int(np.abs(sizes.cumsum() - share * len(self)).argmin()) + 1
        held = np.isin(groups, keys[: min(count, len(keys) - 1)])
        return self.take(np.flatnonzero(~held)), self.take(np.flatnonzero(held))

    def shards(self) -> Iterator[Shard]:
        """Cut into shards by content alone, with the rows of one image in one shard."""
        subjects = self.subjects
        _, first, inverse = np.unique(subjects, return_index=True, return_inverse=True)
        shard: Shard = []
        pictures: dict[Picture, Picture] = {}
        previous, images = None, 0
        for position in np.argsort(first[inverse], kind="stable").tolist():
            sample = self.spool.get(self.indices[position])
            if subjects[position] != previous:
                if len(shard) >= _SHARD_ROWS or images >= _SHARD_IMAGES:
                    yield shard
                    shard, images = [], 0
                previous, pictures = subjects[position], {}
                images += len(sample.images)
            elif len(shard) >= 4 * _SHARD_ROWS:
                yield shard
                shard, images = [], 0
            read = [pictures.get(p) or pictures.setdefault(p, read_image(p)) for p in sample.images]
            shard.append((position, replace(sample, images=tuple(read))))
        if shard:
            yield shard

    def _column(self, values: array) -> np.ndarray:
        column: np.ndarray = np.asarray(values)[self.indices]
        return column
