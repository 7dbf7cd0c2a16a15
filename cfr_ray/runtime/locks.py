"""Locks that hold across the machines of a cluster, and die with their holder."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.runtime.adaptive import is_cluster_named


@contextmanager
def exclusive(home: Home, name: str) -> Iterator[None]:
    """Hold a file lock and, where jobs on many machines share a tracking server, a lock in Ray."""
    is_shared = home.server and is_cluster_named()
    with home.lock(name), _in_ray(f"{name} in {home.identity}") if is_shared else nullcontext():
        yield


def changing(registry: Registry) -> AbstractContextManager[None]:
    """The agent's lock."""
    return exclusive(registry.home, registry.lock_name)


class _Lock:
    """An actor of which only the name counts. Ray gives a name to one actor at a time."""


@contextmanager
def _in_ray(name: str) -> Iterator[None]:
    import ray

    from cfr_ray.runtime.ray_session import on_this_node, ray_session

    with ray_session():
        lock = ray.remote(_Lock).options(
            name=hashlib.sha256(name.encode()).hexdigest(),
            namespace="cfr-ray",
            num_cpus=0,
            label_selector=on_this_node(),  # So that no other node's death frees it.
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
