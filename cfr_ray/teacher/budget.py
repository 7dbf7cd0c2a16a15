"""The daily budget of requests to the teacher."""

import fcntl
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from cfr_ray.errors import BudgetSpentError


def utc_day() -> str:
    return datetime.now(UTC).date().isoformat()


class Budget:
    """Counts each UTC day's requests. With a file, all who share that file share the count."""

    def __init__(
        self, limit: int | None, file: Path | None = None, today: Callable[[], str] = utc_day
    ) -> None:
        self.limit = limit
        self._file = file
        self._today = today
        self._line = ""
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        """The requests of today."""
        stored = ""
        with suppress(OSError):
            stored = self._file.read_text(errors="replace") if self._file else ""
        return max(map(self._count_in, (stored, self._line)))

    @property
    def is_spent(self) -> bool:
        return self.limit is not None and self.used >= self.limit

    def take(self) -> None:
        """Count one more request, or raise BudgetSpentError.

        While the file cannot be written, as on a full disk, this process goes on counting alone.
        """
        with self._lock:
            if self._file:
                with suppress(OSError):
                    self._line = self._take_from(self._file)
                    return
            self._line = self._after_one_more(self.used)

    def _take_from(self, path: Path) -> str:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        with path.open("r+", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            line = self._after_one_more(max(map(self._count_in, (file.read(), self._line))))
            file.seek(0)
            file.write(line)
            file.truncate()
        return line

    def _after_one_more(self, used: int) -> str:
        if self.limit is not None and used >= self.limit:
            raise BudgetSpentError(
                f"The teacher's budget of {self.limit:,} requests a day is spent. It begins again "
                "at 00:00 UTC, and teacher.daily_requests sets it."
            )
        return f"{self._today()} {used + 1}\n"

    def _count_in(self, line: str) -> int:
        day, _, count = line.partition("\n")[0].partition(" ")
        return int(count) if day == self._today() and count.isdecimal() else 0
