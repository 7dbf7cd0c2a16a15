"""What the cluster can offer, and how many processes each stage gets of it."""

import math
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import ray

from cfr_ray.config.settings import Settings
from cfr_ray.errors import SettingsError
from cfr_ray.runtime.cuda import require_cuda
from cfr_ray.runtime.process import cores
from cfr_ray.runtime.ray_session import is_private

if TYPE_CHECKING:
    import torch

ROUTER_PART = 0.01
"""Of a GPU. Encoders and replicas leave it unreserved, so that a solve does not wait for them."""
TOKEN_CPUS = 0.01
"""A reservation that always finds room, and only keeps work off a head node that has no CPUs."""
RETRIES = 3  # Ray's default is often to try for ever.
_CPUS_PER_WORKER = 8


def cluster_gpus() -> int:
    """How many it has, or may grow to."""
    return _most("GPU")


def live_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def free_gpus() -> float:
    return float(ray.available_resources().get("GPU", 0))


def room(settings: Settings) -> int:
    """How many workers the cluster runs well at once."""
    if gpus := _gpus_each(settings):
        return max(1, _most("GPU") * int(1 / gpus))
    return max(room_now(settings), _most("CPU") // max(_CPUS_PER_WORKER, *_node_sizes()))


def room_now(settings: Settings) -> int:
    """The same on the nodes that are up."""
    if gpus := _gpus_each(settings):
        return max(1, int(free_gpus() / gpus + 1e-4))
    return sum(max(1, size // _CPUS_PER_WORKER) for size in _node_sizes())


@dataclass(frozen=True)
class Workers:
    """How many processes a stage gets, and what each holds."""

    count: int
    cpus: int
    gpus: float
    per_node: int

    @classmethod
    def plan(cls, settings: Settings, count: int | None, setting: str) -> "Workers":
        """Refuse what the cluster can never give, since Ray would wait for it for ever."""
        gpus, count, sizes = _gpus_each(settings), count or room(settings), _node_sizes()
        needed = math.ceil(count / int(1 / gpus)) if gpus else 0
        if count > _most("CPU") and not (gpus and _declared("GPU")):
            raise _never(setting, count, count, "CPU")
        if needed > _most("GPU"):
            raise _never(f"{setting} or cluster.gpus_per_worker", count, needed, "GPU")
        per_node = math.ceil(count / len(sizes))
        return cls(count, 1 if gpus else max(1, (min(sizes) - 1) // per_node), gpus, per_node)

    @classmethod
    def for_training(cls, settings: Settings, together: int = 0) -> "Workers":
        """`together` counts the workers of all trainings that run side by side."""
        count = settings.train.workers
        if count > 1 and _gpus_each(settings):  # NCCL refuses two ranks on one GPU.
            whole = settings.cluster.model_copy(update={"gpus_per_worker": 1})
            return cls.plan(settings.model_copy(update={"cluster": whole}), count, "train.workers")
        return replace(cls.plan(settings, max(count, together), "train.workers"), count=count)

    def slots(self, settings: Settings) -> int:
        """How much of `room` these take."""
        return self.count * (int(self.gpus / _gpus_each(settings)) if self.gpus else 1)

    def reserved_cpus(self) -> float:
        """For a training worker. It leaves part of a CPU to tasks on any node."""
        return self.cpus if self.cpus * self.per_node < min(_node_sizes()) else 0.5

    def reserved_gpus(self) -> float:
        """For an encoder or a replica."""
        return self.gpus * (1 - ROUTER_PART)

    def threads(self) -> int:
        """Call this on the worker, whose machine may be another."""
        return max(1, min(4 if self.gpus else self.cpus, cores() // self.per_node))

    def take_device(self) -> "torch.device":
        """For an encoder or a replica: set its threads, and return where its model goes."""
        import torch

        torch.set_num_threads(self.threads())
        if self.gpus:
            require_cuda()
        return torch.device("cuda" if self.gpus else "cpu")


def _gpus_each(settings: Settings) -> float:
    gpus = settings.cluster.gpus_per_worker
    return float(_most("GPU") > 0) if gpus is None else gpus


def _node_sizes() -> list[int]:
    sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    return [size for size in sizes if size] or [1]


def _most(kind: str) -> int:
    return max(int(ray.cluster_resources().get(kind, 0)), _declared(kind))


def _declared(kind: str) -> int:
    """Ray tells no program how far its autoscaler may go, so the cluster's files do."""
    text = "" if is_private() else os.environ.get(f"CFR_MAX_{kind}S", "").strip()
    if text and not text.isdecimal():
        raise SettingsError(f"CFR_MAX_{kind}S: expected a whole number, not {text!r:.40}.")
    return int(text or 0)


def _never(setting: str, count: int, needed: int, kind: str) -> SettingsError:
    place, growth = "this machine", ""
    if not is_private():
        place, growth = "the cluster", f" If it can grow, set CFR_MAX_{kind}S to its limit."
    return SettingsError(
        f"{count} worker(s) need {needed} {kind}(s), and {place} has {_most(kind)}. "
        f"Lower {setting}.{growth}"
    )
