"""Locks that hold across the machines of a cluster, and die with their holder."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import ray

from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.runtime.process import is_remote
from cfr_ray.runtime.ray_session import is_private, on_this_node, ray_session


@ray.remote(num_cpus=0, max_restarts=0)
class _Lock:
    """Only its name counts. Ray gives a name to one actor, and ends that with its owner."""


@contextmanager
def exclusive(
    home: Home, name: str, before_waiting: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """A file lock and, where jobs on many machines share a tracking server, a lock in Ray.

    `before_waiting` gives back idle workers, since the lock's holder may need their resources.
    """
    with ExitStack() as stack:
        if not stack.enter_context(home.lock(name, wait=False)):
            before_waiting()
            stack.enter_context(home.lock(name))
        if home.server and (not is_private() if ray.is_initialized() else is_remote()):
            stack.enter_context(ray_session())
            stack.enter_context(_named(f"{name} in {home.identity}", before_waiting))
        yield


@contextmanager
def changing(
    registry: Registry, before_waiting: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """The agent's lock."""
    with exclusive(registry.home, registry.lock_name, before_waiting):
        yield


@contextmanager
def _named(name: str, before_waiting: Callable[[], None]) -> Iterator[None]:
    # On the holder's own node, so that no other node's death frees it.
    lock = _Lock.options(  # type: ignore[attr-defined]
        name=hashlib.sha256(name.encode()).hexdigest(),
        namespace="cfr-ray",
        label_selector=on_this_node(),
    )
    while True:
        try:
            actor = lock.remote()
            break
        except ValueError:  # The name is taken.
            before_waiting()
            time.sleep(1)
    try:
        yield
    finally:
        ray.kill(actor)
