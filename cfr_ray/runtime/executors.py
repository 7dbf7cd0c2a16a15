"""Which executor each call of an agent gets, and how long it lives."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from cfr_ray.config.settings import Settings
from cfr_ray.errors import InputError
from cfr_ray.runtime.executor import Executor
from cfr_ray.runtime.in_process import InProcess
from cfr_ray.runtime.process import is_remote

_lock = threading.Lock()
_resting = WeakSet[Executor]()
"""Those that agents in this process keep between calls."""


def new_executor() -> Executor:
    from cfr_ray.runtime.on_ray import OnRay

    return OnRay()


def stop_resting_workers() -> None:
    """They hold resources that a server, or another agent, would otherwise wait for."""
    with _lock:
        for executor in _resting:
            executor.stop_workers()


class Executors:
    def __init__(self) -> None:
        self._blocks = 0
        self._kept: Executor | None = None
        self._here, self._here_lock = InProcess(), threading.Lock()

    def keep(self) -> None:
        """Until the matching `release`, calls leave their workers running for the next."""
        self._blocks += 1

    def release(self) -> None:
        self._blocks -= 1
        if not self._blocks and (kept := self._take()):
            kept.close()

    @contextmanager
    def here(self) -> Iterator[InProcess]:
        """This process, whose backbone stays loaded."""
        with self._here_lock:
            yield self._here

    @contextmanager
    def distributed(self) -> Iterator[Executor]:
        executor, keep = self._take() or new_executor(), False
        try:
            stop_resting_workers()
            with self.here() as here:
                here.stop_workers()
            yield executor
            keep = True
        except InputError:
            keep = True
            raise
        finally:  # After Ctrl-C or a failure, no work goes on in the background.
            if not (keep and self._put(executor)):
                executor.close()

    def is_enough_here(self, settings: Settings) -> bool:
        """Whether this process can stand in for an encoder, with none running or elsewhere."""
        asks_for_workers = settings.encode.workers or (
            settings.cluster.gpus_per_worker and not self._here.has_gpu()
        )
        if is_remote() or self._kept or asks_for_workers:
            return False
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            from cfr_ray.runtime.ray_session import is_private

            return is_private()
        return True

    def _take(self) -> Executor | None:
        with _lock:
            kept, self._kept = self._kept, None
            if kept:
                _resting.discard(kept)
            return kept

    def _put(self, executor: Executor) -> bool:
        with _lock:
            if not self._blocks or self._kept:
                return False
            executor.rest()
            self._kept = executor
            _resting.add(executor)
            return True
