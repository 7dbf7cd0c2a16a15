"""The tasks that a server takes over, kept in the log's folder so that they outlast a restart."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.errors import CfrError
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.inference.lineage import Lineage
from cfr_ray.serving.takeover.domains import Domains
from cfr_ray.teacher.promise import Promise

logger = logging.getLogger("ray.serve")
IDLE_SECONDS = 3600
"""After so long, a task that has no expert gives its place to a new one if there is no other."""
_SAVE_SECONDS = 10
_NOT_SAVED = "The tasks' promises cannot be saved. The server's output has the cause."


@dataclass
class Task:
    name: str
    promise: Promise
    is_begun_here: bool
    """False for a domain that the agent had already, which does not count toward the bound."""
    used: float = 0.0
    judged: int = 0
    """How often the judge has been asked about it."""
    lineage: Lineage | None = None
    """That of the expert which the promise's checks are about, once there is one."""

    def is_about(self, expert: Lineage | None) -> bool:
        """Return whether the promise covers this expert, and may take checks of it."""
        return self.lineage is None or (expert is not None and expert.continues(self.lineage))


class _StoredTask(BaseModel):
    format: Literal[1] = 1
    teacher_model: str | None
    is_begun_here: bool
    used: float
    judged: int
    promise: dict[str, Any]
    lineage: Lineage | None = None


class Tasks:
    """Use it on the event loop. With no `folder`, the tasks end with the process."""

    def __init__(self, settings: Settings, folder: LogFolder | None, agent: str) -> None:
        self._settings, self._seed = settings.teacher, settings.train.seed
        self._log = folder
        self._folder = folder.root / "tasks" / agent if folder else None
        self._tasks: dict[str, Task] = {}
        self._followed: Domains | None = None
        self._unsaved: set[str] = set()
        self._saving: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self.problems: list[str] = []
        try:
            for file in self._folder.entries()[0] if self._folder else ():
                self._load(file)
        except (OSError, CfrError) as error:
            logger.warning("The tasks in %s cannot be read: %s", self._folder, error)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tasks)

    def get(self, name: str | None) -> Task | None:
        return self._tasks.get(name or "")

    def outdated(self, name: str) -> dict[str | None, float]:
        """Return the teacher's changes of mind on a task. Any thread may call this one."""
        task = self.get(name)
        return task.promise.outdated() if task else {}

    def follow(self, domains: Domains) -> None:
        """Drop the evidence on each expert that has been forgotten, replaced or rolled back."""
        if domains is self._followed or not domains.release:
            return
        self._followed = domains
        for task in [*self._tasks.values()]:
            if (served := domains.lineages.get(task.name)) == task.lineage:
                continue
            if served is None:
                del self._tasks[task.name]
            elif not task.is_about(served):
                # The teacher's changes of mind hold, whichever expert answers.
                promise, outdated = self._new_promise(), task.promise.state()["outdated"]
                promise.restore(promise.state() | {"outdated": outdated})
                task.promise, task.judged = promise, 0
            task.lineage = served
            self.changed(task)

    def has_room(self, name: str, domains: Domains) -> bool:
        """Return whether this task is open, or could be."""
        is_known = name in self._tasks or name in domains.names
        return is_known or not self._is_full or self._idle(domains) is not None

    def open(self, name: str, domains: Domains) -> Task | None:
        """Return the task, and begin it if it is new. None if the bound leaves no room for it."""
        if name not in self._tasks:
            if not self.has_room(name, domains):
                return None
            is_new, lineage = name not in domains.names, domains.lineages.get(name)
            if is_new and self._is_full and (idle := self._idle(domains)):
                del self._tasks[idle.name]
                self._unsaved.add(idle.name)
            self._tasks[name] = Task(name, self._new_promise(), is_new, lineage=lineage)
        self.changed(self._tasks[name])
        return self._tasks[name]

    def changed(self, task: Task) -> None:
        """Note that the task is in use, and save it soon."""
        task.used = time.time()
        if self._folder:
            self._unsaved.add(task.name)
            self._saving = self._saving or asyncio.create_task(self._keep_saving())

    async def close(self) -> None:
        self._closing.set()
        if self._saving:
            await self._saving

    def _new_promise(self) -> Promise:
        return Promise(self._settings.agreement, self._settings.audit, self._seed)

    @property
    def _is_full(self) -> bool:
        return sum(task.is_begun_here for task in self._tasks.values()) >= self._settings.max_tasks

    def _idle(self, domains: Domains) -> Task | None:
        """Return a task that can give up its place, if there is one."""
        begun = (task for task in self._tasks.values() if task.is_begun_here)
        unlearned = (task for task in begun if task.name not in domains.names)
        oldest = min(unlearned, key=lambda task: task.used, default=None)
        return oldest if oldest and time.time() - oldest.used >= IDLE_SECONDS else None

    def _load(self, file: Location) -> None:
        promise = self._new_promise()
        try:
            stored = _StoredTask.model_validate_json(file.read())
            # Agreement with one model promises nothing about another.
            if stored.teacher_model == self._settings.model:
                promise.restore(stored.promise)
        except (ValueError, KeyError, TypeError):
            logger.warning("%s cannot be read, so its task goes back to the teacher.", file)
            return
        self._tasks[file.stem] = Task(
            file.stem, promise, stored.is_begun_here, stored.used, stored.judged, stored.lineage
        )

    async def _keep_saving(self) -> None:
        is_last = False
        while not is_last:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _SAVE_SECONDS)
            is_last = self._closing.is_set()
            names, self._unsaved = self._unsaved, set()
            contents = {name: self._content(name) for name in names}
            try:
                await asyncio.to_thread(self._write, contents)
            except (OSError, CfrError) as error:
                if not self.problems:
                    logger.warning("The tasks cannot be saved in %s: %s", self._folder, error)
                self._unsaved |= names
                self.problems = [_NOT_SAVED]
            else:
                self.problems = []

    def _content(self, name: str) -> bytes | None:
        """Return what the task's file holds. None for a task that has lost its place."""
        if (task := self._tasks.get(name)) is None:
            return None
        stored = _StoredTask(
            teacher_model=self._settings.model,
            is_begun_here=task.is_begun_here,
            used=task.used,
            judged=task.judged,
            promise=task.promise.state(),
            lineage=task.lineage,
        )
        return stored.model_dump_json().encode()

    def _write(self, contents: dict[str, bytes | None]) -> None:
        assert self._log and self._folder
        for name, content in contents.items():
            file = self._folder / f"{name}.json"
            if content is not None:
                self._log.create()
                file.write_whole(content)
            elif file.is_file():
                file.delete_file()
