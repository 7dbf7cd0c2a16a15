"""A solved router: features in, a choice of expert out."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from threadpoolctl import threadpool_limits

from cfr_ray.routing.moments import DomainMoments, Features
from cfr_ray.routing.ridge import solve_ridge
from cfr_ray.settings import RouterSettings


@dataclass(frozen=True)
class Route:
    shares: dict[str, float]
    """The experts that answer, the largest share first. Empty for the plain backbone."""
    scores: dict[str, float]
    familiarity: float

    @property
    def expert(self) -> str | None:
        return next(iter(self.shares), None)


@dataclass(frozen=True, eq=False)
class Router:
    names: tuple[str, ...]
    """The domains, in name order."""
    settings: RouterSettings
    arrays: dict[str, np.ndarray]

    @classmethod
    def solve(
        cls,
        domains: Mapping[str, Callable[[], DomainMoments]],
        settings: RouterSettings,
        *,
        gpu: bool = False,
    ) -> "Router":
        """Sum in name order on one thread, so that the bits never depend on the learning order."""
        names = tuple(sorted(domains))
        with threadpool_limits(1):
            prompts = (domains[name]()["prompt"] for name in names)
            arrays = {"weights": solve_ridge(prompts, settings.ridge, gpu=gpu)}
        return cls(names, settings, {k: np.ascontiguousarray(v) for k, v in arrays.items()})

    def route(self, features: Features) -> list[Route]:
        scores = features["prompt"].astype(np.float64) @ self.arrays["weights"]
        return [
            Route(
                {self.names[row.argmax()]: 1.0},
                dict(zip(self.names, row.tolist(), strict=True)),
                float(row.max()),
            )
            for row in scores
        ]

    @property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.arrays):
            digest.update(self.arrays[name].tobytes())
        return digest.hexdigest()

    def dump(self) -> dict[str, bytes]:
        described = {"names": self.names, "settings": self.settings.model_dump()}
        return {
            "router.json": json.dumps(described, indent=1).encode(),
            "router.safetensors": safetensors.numpy.save(self.arrays),
        }

    @classmethod
    def load(cls, files: Mapping[str, bytes]) -> "Router":
        described = json.loads(files["router.json"])
        arrays = safetensors.numpy.load(files["router.safetensors"])
        return cls(tuple(described["names"]), RouterSettings(**described["settings"]), arrays)
