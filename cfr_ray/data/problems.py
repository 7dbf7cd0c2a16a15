"""Problems gathered over a whole pass, and told by kind."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from cfr_ray.errors import DataError

_IN_FULL = 10
_BY_NUMBER = 200


@dataclass(frozen=True, slots=True)
class Problem:
    place: str
    message: str
    """Its kind, a colon, and the particulars."""
    whole_file: bool = False
    """The rest of the file is unread, so skipping bad rows cannot get past it."""
    of_columns: bool = False
    """Its cause is in the file's columns, so it is told once a file, with no list of rows."""

    @property
    def file(self) -> str:
        return self.place.rpartition(" row ")[0]

    @property
    def kind(self) -> str:
        return self.message.partition(":")[0]


class Problems:
    def __init__(self) -> None:
        self.bad_rows: Counter[str] = Counter()
        """How many rows each kind of problem spoils."""
        self.fatal = False
        self._first: dict[str, list[Problem]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._first)

    @property
    def kinds(self) -> list[str]:
        return list(self._first)

    @property
    def are_of_columns(self) -> bool:
        """Whether there are some, and the cause of each is in a file's columns."""
        return bool(self) and all(first[0].of_columns for first in self._first.values())

    def first(self, kind: str) -> Problem:
        return self._first[kind][0]

    def add(self, problem: Problem) -> None:
        self.fatal |= problem.whole_file
        self.bad_rows.update([] if problem.whole_file else [problem.kind])
        self._keep(problem)

    def extend(self, later: "Problems") -> None:
        self.fatal |= later.fatal
        self.bad_rows += later.bad_rows
        for problem in (problem for first in later._first.values() for problem in first):
            self._keep(problem)

    def remove(self, kind: str) -> None:
        self._first.pop(kind, None)
        self.bad_rows.pop(kind, None)

    def _keep(self, problem: Problem) -> None:
        first = self._first[problem.kind]
        is_told = problem.of_columns and any(
            each.of_columns and each.file == problem.file for each in first
        )
        if not is_told and (problem.whole_file or len(first) < _BY_NUMBER):
            first.append(problem)

    def texts(self) -> list[str]:
        """One text per kind: its count, its first rows in full, and the numbers of the next."""
        texts = []
        for kind, first in self._first.items():
            count = self.bad_rows[kind]
            lines = [f"{kind} ({count:,} rows):"] if count > 1 else []
            told: set[str] = set()
            others: dict[str, list[str]] = defaultdict(list)
            for problem in first:
                is_new = len(told) < _IN_FULL and problem.message not in told
                if problem.whole_file or problem.of_columns or is_new:
                    told.add(problem.message)
                    stop = "" if problem.message.endswith("?") else "."
                    lines.append(f"{problem.place}: {problem.message}{stop}")
                else:
                    others[problem.file].append(problem.place.rpartition(" row ")[2])
            lines += [f"also {file} row {', '.join(rows)}" for file, rows in others.items()]
            if count > len(first) and not first[0].of_columns:
                lines.append(f"and {count - len(first):,} more")
            texts.append("\n  ".join(lines))
        return texts


class ColumnError(DataError):
    """Raised for a row whose fault is in its file's columns, and so in many rows alike."""


class RowWarning(UserWarning):
    """Raised by `inspect` for a training row that passed every check, but is not used in full."""
