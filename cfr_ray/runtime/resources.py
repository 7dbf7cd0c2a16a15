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
_THREADS_BESIDE_A_GPU = 4


def cluster_gpus() -> int:
    """How many it has, or may grow to."""
    return _most("GPU")


def live_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def free_gpus() -> float:
    return float(ray.available_resources().get("GPU", 0))


def has_cpu_workers() -> bool:
    """Whether the cluster says that its autoscaler can start nodes for CPU work."""
    return _declared("CPU") > 0


def without_gpus(settings: Settings) -> Settings:
    return _with_gpus_each(settings, 0)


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
    on_cluster: bool = False
    """Whether they may run on other nodes than those that were up when they were planned."""

    @classmethod
    def plan(cls, settings: Settings, count: int | None, setting: str) -> "Workers":
        """Refuse what the cluster can never give, since Ray would wait for it for ever."""
        gpus, sizes = _gpus_each(settings), _node_sizes()
        # A CPU encoder or replica reserves too little to start a node, so more would only share.
        count = count or (room(settings) if gpus else room_now(settings))
        needed = math.ceil(count / int(1 / gpus)) if gpus else 0
        if count > _most("CPU") and not (gpus and _declared("GPU")):
            raise _never(setting, count, count, "CPU")
        if needed > _most("GPU"):
            raise _never(f"{setting} or cluster.gpus_per_worker", count, needed, "GPU")
        per_node = math.ceil(count / len(sizes))
        cpus = 1 if gpus else max(1, (min(sizes) - 1) // per_node)
        return cls(count, cpus, gpus, per_node, on_cluster=not is_private())

    @classmethod
    def for_training(cls, settings: Settings, together: int = 0) -> "Workers":
        """`together` counts the workers of all trainings that run side by side."""
        count = settings.train.workers
        if count > 1 and _gpus_each(settings):  # NCCL refuses two ranks on one GPU.
            return cls.plan(_with_gpus_each(settings, 1), count, "train.workers")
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
        """Return a worker's share of its node's cores. Call this on the worker."""
        cpus, sharing = self.cpus, self.per_node
        if self.on_cluster:
            node = _this_node()
            size = int(node.get("CPU", 1))  # In a container, `cores` counts the whole machine's.
            if self.gpus:
                sharing = max(1, int(node.get("GPU", 1)) * int(1 / self.gpus))
                return max(1, min(_THREADS_BESIDE_A_GPU, min(size, cores()) // sharing))
            cpus = (size - 1) // sharing
        return max(1, min(_THREADS_BESIDE_A_GPU if self.gpus else cpus, cores() // sharing))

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


def _with_gpus_each(settings: Settings, gpus: float) -> Settings:
    cluster = settings.cluster.model_copy(update={"gpus_per_worker": gpus})
    return settings.model_copy(update={"cluster": cluster})


def _this_node() -> dict[str, float]:
    """Return the resources of the node that this process runs on."""
    own = ray.get_runtime_context().get_node_id()
    return next(node["Resources"] for node in ray.nodes() if node["NodeID"] == own)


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
