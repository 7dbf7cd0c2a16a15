"""Every task's counts, kept in the log's folder so that they outlast a restart."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Literal

from pydantic import BaseModel, ValidationError

from cfr_ray.data.location import Location
from cfr_ray.errors import CfrError
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.serving.figures.counts import Outcome, TaskCounts

logger = logging.getLogger("ray.serve")
MAX_TASKS = 1000
_MAX_UNSAVED = 100_000
_SAVE_SECONDS = 10
_NOT_SAVED = "The tasks' figures cannot be saved. The server's output has the cause."

_Change = tuple[str, Callable[[TaskCounts], None]]


class _Figures(BaseModel):
    format: Literal[1] = 1
    tasks: dict[str, TaskCounts] = {}
    """The task that has been idle longest comes first."""

    def apply(self, task: str, change: Callable[[TaskCounts], None]) -> None:
        self.tasks[task] = self.tasks.pop(task) if task in self.tasks else TaskCounts()
        change(self.tasks[task])
        if len(self.tasks) > MAX_TASKS:
            del self.tasks[next(iter(self.tasks))]


class TaskHistory:
    """Counting never waits for the disk. With no `folder`, the counts end with the process."""

    def __init__(self, folder: LogFolder | None, agent: str) -> None:
        self.problems: list[str] = []
        self._folder, self._agent = folder, agent
        self._figures = _Figures()
        self._unsaved = deque[_Change](maxlen=_MAX_UNSAVED if folder else 0)
        self._counting, self._saving = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        if folder:
            self.save()
            threading.Thread(target=self._keep_saving, daemon=True).start()

    def answered(self, task: str, outcome: Outcome, usage: tuple[int, int] | None = None) -> None:
        """Count a request. `usage` is the teacher's prompt and completion tokens, if it told."""
        self._count(
            task, partial(TaskCounts.answered, when=time.time(), outcome=outcome, usage=usage)
        )

    def audited(self, task: str, agreed: bool, chance: float = 1.0) -> None:
        """Count whether the teacher agreed with an answer that we were sure of.

        `chance` is the probability with which that answer was picked for an audit.
        """
        change = partial(TaskCounts.audited, when=time.time(), agreed=agreed, weight=1 / chance)
        self._count(task, change)

    def tasks(self, is_shown: Callable[[str], bool]) -> dict[str, TaskCounts]:
        """Return the counts in name order. Read them on the thread that counts."""
        with self._counting:
            tasks = self._figures.tasks
            return {name: tasks[name] for name in sorted(tasks) if is_shown(name)}

    def save(self) -> None:
        """Add the new counts to the file's, which another server may have added to as well."""
        if self._folder is None:
            return
        file = self._folder.root / "figures" / f"{self._agent}.json"
        with self._saving:
            with self._counting:
                changes = [*self._unsaved]
                self._unsaved.clear()
            try:
                figures = _read(file)
                for change in changes:
                    figures.apply(*change)
                if changes:
                    self._folder.create()
                    file.write_whole(figures.model_dump_json().encode())
            except (OSError, CfrError) as error:
                if not self.problems:
                    logger.warning("The tasks' figures cannot be saved in %s: %s", file, error)
                self.problems = [_NOT_SAVED]
                with self._counting:
                    self._unsaved = deque([*changes, *self._unsaved], _MAX_UNSAVED)
                return
            self.problems = []
            with self._counting:
                for change in self._unsaved:
                    figures.apply(*change)
                self._figures = figures

    def close(self) -> None:
        self._closed.set()
        self.save()

    def _count(self, task: str, change: Callable[[TaskCounts], None]) -> None:
        with self._counting:
            self._figures.apply(task, change)
            self._unsaved.append((task, change))

    def _keep_saving(self) -> None:
        while not self._closed.wait(_SAVE_SECONDS):
            if self._unsaved:
                self.save()


def _read(file: Location) -> _Figures:
    if not file.is_file():
        return _Figures()
    try:
        return _Figures.model_validate_json(file.read())
    except ValidationError:
        message = "it is damaged, or from a later cfr-ray. Move it away to count from zero."
        raise CfrError(message) from None
