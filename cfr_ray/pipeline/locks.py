"""Locks that hold across the machines of a cluster, and die with their holder."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray

from cfr_ray.cluster import is_private, is_remote, ray_session
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry


@ray.remote(num_cpus=0, max_restarts=0)
class _Lock:
    """Only its name counts. Ray gives a name to one actor, and ends that with its owner."""


@contextmanager
def exclusive(home: Home, name: str) -> Iterator[None]:
    """A folder is on one machine, so its own lock does. A tracking server is reached from many."""
    with ExitStack() as stack:
        stack.enter_context(home.lock(name))
        if home.server and (not is_private() if ray.is_initialized() else is_remote()):
            stack.enter_context(ray_session())
            stack.enter_context(_named(f"{name} in {home.identity}"))
        yield


@contextmanager
def changing(registry: Registry) -> Iterator[None]:
    """The agent's lock."""
    with exclusive(registry.home, registry.lock_name):
        yield


@contextmanager
def _named(name: str) -> Iterator[None]:
    # On the holder's own node, so that no other node's death frees it.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    lock = _Lock.options(  # type: ignore[attr-defined]
        name=hashlib.sha256(name.encode()).hexdigest(), namespace="cfr-ray", label_selector=here
    )
    while True:
        try:
            actor = lock.remote()
            break
        except ValueError:  # The name is taken.
            time.sleep(1)
    try:
        yield
    finally:
        ray.kill(actor)
