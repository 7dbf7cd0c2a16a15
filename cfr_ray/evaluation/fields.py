"""Comparing two JSON objects leaf by leaf, whatever the order of their keys and list items."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np

from cfr_ray.extraction.leaves import Path, leaves, object_in, spelled

Normalise = Callable[[str], str]
_MOST_LISTED = 100


@dataclass
class FieldMatch:
    """A null and an empty text count as absent."""

    given: dict[Path, bool] = field(default_factory=dict)
    """Each leaf of the answer, and whether it is right."""
    wanted: int = 0
    """How many leaves the reference has."""
    missed: list[Path] = field(default_factory=list)
    """The reference's leaves for which the answer has no value."""
    is_object: bool = True

    @classmethod
    def of(cls, answer: str, reference: dict[str, Any], normalise: Normalise) -> "FieldMatch":
        found = object_in(answer)
        match = cls(wanted=len(_filled(reference, ())), is_object=found is not None)
        match._compare(found or {}, reference, (), normalise)
        return match

    @property
    def f1(self) -> float:
        total = len(self.given) + self.wanted
        return 2 * sum(self.given.values()) / total if total else float(self.is_object)

    def by_field(self) -> Iterator[tuple[str, bool]]:
        """Each value that either side has, under its field's name, and whether it is right."""
        marks = (*self.given.items(), *((path, False) for path in self.missed))
        return ((spelled(path, positions=False), right) for path, right in marks)

    def _compare(self, given: Any, wanted: Any, path: Path, normalise: Normalise) -> None:
        if isinstance(given, dict) and isinstance(wanted, dict):
            for key in given | wanted:
                self._compare(given.get(key), wanted.get(key), (*path, key), normalise)
        elif isinstance(given, list) and isinstance(wanted, list):
            partners = _paired(given, wanted, normalise)
            for at, item in enumerate(given):
                partner = wanted[partners[at]] if at in partners else None
                self._compare(item, partner, (*path, at), normalise)
            for at in set(range(len(wanted))) - set(partners.values()):
                self.missed += _filled(wanted[at], (*path, at))
        else:
            own, others = list(_filled(given, path)), list(_filled(wanted, path))
            is_right = own == others == [path] and _key(given, normalise) == _key(wanted, normalise)
            self.given |= dict.fromkeys(own, is_right)
            self.missed += [each for each in others if each not in self.given]


def field_accuracies(matches: Iterable[FieldMatch]) -> dict[str, float]:
    """For each field, the percent that is right of the values that the answer or reference has."""
    counts, right = Counter[str](), Counter[str]()
    for name, is_right in (pair for match in matches for pair in match.by_field()):
        counts[name] += 1
        right[name] += is_right
    listed = dict(counts.most_common(_MOST_LISTED))
    return {name: 100 * right[name] / counts[name] for name in counts if name in listed}


def _filled(value: Any, path: Path) -> dict[Path, Any]:
    return {each: leaf for each, leaf in leaves(value, path) if leaf is not None and leaf != ""}


def _key(leaf: Any, normalise: Normalise) -> object:
    """Numbers are equal by their value, and never equal to a text or to true."""
    if isinstance(leaf, str):
        return normalise(leaf)
    return (leaf,) if isinstance(leaf, bool) else Decimal(leaf)


def _paired(given: list[Any], wanted: list[Any], normalise: Normalise) -> dict[int, int]:
    """From positions in `given` to those in `wanted`, such that the most leaves agree."""
    from scipy.optimize import linear_sum_assignment

    def bag(item: Any) -> Counter[object]:
        filled = _filled(item, ()).items()
        return Counter((spelled(p, positions=False), _key(leaf, normalise)) for p, leaf in filled)

    left, right = [*map(bag, given)], [*map(bag, wanted)]
    shared = np.reshape([(a & b).total() for a in left for b in right], (len(left), len(right)))
    rows, columns = linear_sum_assignment(shared, maximize=True)
    return dict(zip(rows.tolist(), columns.tolist(), strict=True))
