"""A salted hash of each row that a head has learned, with what is needed to take the row out."""

import hashlib
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from cfr_ray.data.weights import Files
from cfr_ray.routing.kind import VIEWS

_DESCRIPTION, _ROWS = "ledger.json", "ledger.safetensors"
ENTRY = np.dtype(
    [
        ("hash", np.uint64),
        ("batch", np.int32),
        ("answer", np.int32),
        ("weight", np.int64),  # How often the head counts the row.
        *((view, np.int32) for view in VIEWS),  # The router's centre that has the row, or -1.
    ]
)


class Batch(NamedTuple):
    """Rows that were learned together."""

    salt: str
    training: str
    """The checksum of their `StoredTraining`."""
    views: Sequence[str]
    """Those to whose moments they were added."""


class Taught(NamedTuple):
    given: str | None
    """The answer as the data had it."""
    current: str | None
    """The same after any `relabel`."""


@dataclass(frozen=True, eq=False)
class Ledger:
    batches: tuple[Batch, ...] = ()
    answers: tuple[Taught, ...] = ()
    entries: np.ndarray = field(default_factory=lambda: np.empty(0, ENTRY))

    @classmethod
    def of(cls, training: str, prompts: np.ndarray, answers: Sequence[str | None]) -> "Ledger":
        """`prompts` are the rows' hashes. A row that calls a tool has no answer."""
        salt, entries = secrets.token_hex(16), np.zeros(len(prompts), ENTRY)
        numbers = {answer: at for at, answer in enumerate(dict.fromkeys(answers))}
        entries["hash"], entries["answer"] = _salted(salt, prompts), [*map(numbers.get, answers)]
        taught = tuple(Taught(answer, answer) for answer in numbers)
        return cls((Batch(salt, training, ()),), taught, entries)

    def as_learned(self, centres: Mapping[str, np.ndarray], weights: np.ndarray | int) -> "Ledger":
        """`centres` has an entry for each view to whose moments the rows were added."""
        entries = self.entries.copy()
        entries["weight"] = weights
        for view in VIEWS:
            entries[view] = centres.get(view, -1)
        batches = tuple(batch._replace(views=sorted(centres)) for batch in self.batches)
        return Ledger(batches, self.answers, entries)

    @property
    def current_answers(self) -> list[str | None]:
        return [self.answers[at].current for at in self.entries["answer"].tolist()]

    def __len__(self) -> int:
        return len(self.entries)

    def __add__(self, later: "Ledger") -> "Ledger":
        entries = later.entries.copy()
        entries["batch"] += len(self.batches)
        entries["answer"] += len(self.answers)
        both = np.concatenate([self.entries, entries])
        return Ledger(self.batches + later.batches, self.answers + later.answers, both)

    def find(self, prompts: np.ndarray) -> list[list[int]]:
        """For each prompt, the positions of the entries that have it."""
        order = np.argsort(self.entries["hash"], kind="stable")
        hashes, found = self.entries["hash"][order], [list[int]() for _ in prompts]
        for batch in self.batches:
            salted = _salted(batch.salt, prompts)
            starts, ends = hashes.searchsorted(salted), hashes.searchsorted(salted, "right")
            for row in np.flatnonzero(starts < ends):
                found[row] += order[starts[row] : ends[row]].tolist()
        return found

    def taught(self, position: int) -> Taught:
        return self.answers[int(self.entries["answer"][position])]

    def batch(self, position: int) -> Batch:
        return self.batches[int(self.entries["batch"][position])]

    def take(self, rows: np.ndarray) -> "Ledger":
        """The entries at these positions, or of this mask. No other's answer is kept."""
        entries = self.entries[rows]
        used, entries["answer"] = np.unique(entries["answer"], return_inverse=True)
        return Ledger(self.batches, tuple(self.answers[at] for at in used), entries)

    def relabelled(self, rename: Callable[[str], str]) -> "Ledger":
        answers = (Taught(given, current and rename(current)) for given, current in self.answers)
        return replace(self, answers=tuple(answers))

    def with_centres_moved(self, view: str, new_positions: np.ndarray) -> "Ledger":
        """`new_positions` has one for each of the view's old centres, or -1 if that has gone."""
        entries = self.entries.copy()
        entries[view] = np.append(new_positions, -1)[entries[view]]
        return replace(self, entries=entries)

    def dump(self) -> Files:
        columns = {name: np.ascontiguousarray(self.entries[name]) for name in ENTRY.names or ()}
        described = {"batches": self.batches, "answers": self.answers}
        return {
            _DESCRIPTION: json.dumps(described).encode(),
            _ROWS: safetensors.numpy.save(columns),
        }

    @classmethod
    def load(cls, files: Mapping[str, bytes]) -> "Ledger":
        """It is empty if these files have none."""
        if _DESCRIPTION not in files:
            return cls()
        described, columns = json.loads(files[_DESCRIPTION]), safetensors.numpy.load(files[_ROWS])
        entries = np.zeros(len(columns["hash"]), ENTRY)
        for name, column in columns.items():
            entries[name] = column
        batches = tuple(Batch(*each) for each in described["batches"])
        return cls(batches, tuple(Taught(*each) for each in described["answers"]), entries)


def _salted(salt: str, prompts: np.ndarray) -> np.ndarray:
    key = bytes.fromhex(salt)
    digests = (hashlib.blake2b(p.to_bytes(8), key=key, digest_size=8) for p in prompts.tolist())
    return np.array([int.from_bytes(each.digest()) for each in digests], np.uint64)
