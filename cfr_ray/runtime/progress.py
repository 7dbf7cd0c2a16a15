"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

_LINE_EVERY_SECONDS = 20
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class Progress:
    """What one call tells the user while it runs."""

    def __init__(self, *, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self.warnings: list[str] = []

    def warn(self, warnings: Iterable[str]) -> None:
        """Show each new warning, and keep it for the command's result."""
        for warning in warnings:
            if warning not in self.warnings:
                self.warnings.append(warning)
                self.note(f"Warning: {warning}")

    def note(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True, emoji=False)

    @contextmanager
    def stage(self, title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Yield a function to call with each further amount done."""
        live = self._console.is_terminal and not self._console.quiet
        bar = bars.Progress(
            bars.TextColumn("{task.description:<28}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            "ETA",
            bars.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not live,
            refresh_per_second=2,
            speed_estimate_period=300,
        )
        task_id = bar.add_task(title, total=total)
        task = bar.tasks[0]
        began = told = time.monotonic()

        def advance(amount: int) -> None:
            nonlocal told
            bar.advance(task_id, amount)
            if not live and time.monotonic() - told > _LINE_EVERY_SECONDS and task.time_remaining:
                told = time.monotonic()
                self.note(f"{title}: {task.completed:,.0f}/{total:,}, ETA {task.time_remaining} s")

        if live:
            bar.start()
        try:
            yield advance
        finally:
            if live:
                bar.stop()
        self.note(f"{title}: done in {time.monotonic() - began:.0f} s")
