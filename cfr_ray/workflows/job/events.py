"""A job's progress as events, in words that show none of the server's own paths."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from cfr_ray.errors import CfrError, DataError
from cfr_ray.runtime.progress import Progress
from cfr_ray.serving.jobs.records import Event, Failure, Job, Level, named_in
from cfr_ray.serving.jobs.store import JobStore

_PLACE = re.compile(r"""(?<![\w./<])(?:[a-z0-9]+:/)?/[\w./][^\s'"`(),]*(?<![.:;])""")
_HOME = re.compile(r"""<home>[^\s'"`(),]*(?<![.:;])""")
_OF_THE_SERVER = "<a place on the server>"
_FLAG = re.compile(r"--(set|skip-bad-rows|new-answers|replace)\b")
_FLAGS_IN_A_JOB = (
    "A job takes such flags as fields of its request, as in "
    'extra_body={"skip_bad_rows": True, "settings": {"data.holdout": 0.2}}.'
)
_SECONDS_BETWEEN_EVENTS, _MOST_EVENTS_IN_A_STAGE = 2, 100
_MOST_CHARACTERS = 20_000


class JobProgress(Progress):
    def __init__(self, store: JobStore, job: Job, domains: Iterable[str]) -> None:
        """`domains` are the agent's. An event records which of the others it names."""
        super().__init__(shown=False)
        self._store, self._job = store, job
        self._others = [name for name in domains if name != job.request.domain]

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self.warnings:
                self.warnings.append(warning)
                self.note(warning, "warn")

    def note(self, text: str, level: Level = "info") -> None:
        message = self.for_the_caller(text)
        named = named_in(message, self._others)
        self._store.add_event(self._job.id, Event(message=message, level=level, domains=named))

    @contextmanager
    def stage(self, title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        done, told, told_at = 0, 0, time.monotonic()

        def tell(message: str) -> None:
            event = Event(message=message, stage=title, done=done, total=total)
            self._store.add_event(self._job.id, event)

        def advance(amount: int) -> None:
            nonlocal done, told, told_at
            done += amount
            is_due = time.monotonic() - told_at > _SECONDS_BETWEEN_EVENTS
            if total and is_due and done - told >= total / _MOST_EVENTS_IN_A_STAGE:
                told, told_at = done, time.monotonic()
                tell(f"{title}: {done:,}/{total:,}")

        tell(title)
        yield advance

    @contextmanager
    def with_logged_warnings(self) -> Iterator[None]:
        """Also tell what is logged meanwhile, such as why a worker waits for a GPU."""
        logger, handler = logging.getLogger("cfr_ray"), _Handler(self)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)

    def for_the_caller(self, text: str, *, quotes_rows: bool = False) -> str:
        """Give the upload's paths from its top, and hide all others unless they are a row's own."""
        upload = str(self._store.upload(self._job.id))
        text = text.replace(f"{upload}/", "").replace(upload, "the upload")
        text = _HOME.sub(_OF_THE_SERVER, text.replace(str(self._store.home.folder), "<home>"))
        if not quotes_rows:
            text = _PLACE.sub(_OF_THE_SERVER, text)
        return text[:_MOST_CHARACTERS].encode(errors="backslashreplace").decode()

    def failure(self, error: CfrError) -> Failure:
        """Return an error as the caller reads it, and say how a job takes any flag in it."""
        text = self.for_the_caller(str(error), quotes_rows=isinstance(error, DataError))
        advice = f"\n{_FLAGS_IN_A_JOB}" if _FLAG.search(text) else ""
        return Failure(code=error.code, message=text + advice)


class _Handler(logging.Handler):
    def __init__(self, progress: JobProgress) -> None:
        super().__init__(logging.WARNING)
        self._progress = progress

    def emit(self, record: logging.LogRecord) -> None:
        self._progress.warn([record.getMessage()])
