"""A file of JSON lines that only grows, so that nothing that was paid for is lost in a crash."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Journal:
    path: Path

    def read(self) -> Iterator[Any]:
        """Yield each entry, oldest first. One that a crash cut short is skipped."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield json.loads(line)

    def add(self, entry: list[Any] | dict[str, Any]) -> None:
        """The line break comes first, so an entry never joins one that was cut short."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab", buffering=0) as file:
            file.write(b"\n" + json.dumps(entry).encode())
