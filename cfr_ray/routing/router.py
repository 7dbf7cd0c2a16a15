"""A solved router: features in, a choice of expert out."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import safetensors.numpy
from threadpoolctl import threadpool_limits

from cfr_ray.errors import SettingsError
from cfr_ray.routing.familiarity import familiarities, solve_familiarity
from cfr_ray.routing.gaussian import Arrays, gaussian_costs, solve_gaussians
from cfr_ray.routing.moments import Features, Moments, present
from cfr_ray.routing.ridge import solve_ridge
from cfr_ray.settings import RouterSettings

_VIEWS = ("text", "image")
_SHARPNESS = 40.0
"""Turns Gaussian costs into scores that sum to 1."""
_TEXT_BESIDE_IMAGE = 0.35
"""The most that wording counts against a domain when there is an image.

That tells apart domains with the same images, but a reworded question cannot outvote its image.
"""


@dataclass(frozen=True)
class Route:
    shares: dict[str, float]
    """The experts that answer, the largest share first. Empty for the plain backbone."""
    scores: dict[str, float]
    familiarity: float

    @property
    def expert(self) -> str | None:
        return next(iter(self.shares), None)

    @property
    def nearest(self) -> str | None:
        """The expert with the top score, even if the row is then turned away."""
        return max(self.scores, key=self.scores.__getitem__, default=self.expert)


@dataclass(frozen=True, eq=False)
class Router:
    names: tuple[str, ...]
    """The domains, in name order."""
    settings: RouterSettings
    arrays: Arrays
    """Ridge's `weights`, and `VIEW.NAME` for the rest. `VIEW.domains` says which have the view."""

    @classmethod
    def solve(
        cls,
        domains: Mapping[str, Callable[[], Mapping[str, Moments]]],
        settings: RouterSettings,
        *,
        gpu: bool = False,
        order: Sequence[str] | None = None,
    ) -> "Router":
        """Sum in name order on one thread, so that the bits never depend on the learning order.

        `order` sums only those domains, and in that order, to measure whether it would matter.
        """
        names = tuple(order or sorted(domains))
        views = {name: set(domains[name]()) for name in names}

        def having(view: str) -> Iterator[Moments]:
            return (domains[name]()[view] for name in names if view in views[name])

        arrays: Arrays = {}
        with threadpool_limits(1):
            if names and settings.kind == "ridge":
                if lacking := [name for name in names if settings.view not in views[name]]:
                    raise SettingsError(
                        f"router.view: {', '.join(lacking)} has no {settings.view} view. Every "
                        f"domain has: {', '.join(sorted(set.intersection(*views.values())))}."
                    )
                arrays["weights"] = solve_ridge(having(settings.view), settings.ridge, gpu=gpu)
            for view in _VIEWS:
                if not any(has_view := [view in views[name] for name in names]):
                    continue
                solved = solve_familiarity(having(view), settings.reject_rate)
                if settings.kind == "gaussian":
                    solved |= solve_gaussians(partial(having, view), settings)
                solved["domains"] = np.array(has_view)
                arrays |= {f"{view}.{key}": array for key, array in solved.items()}
        return cls(names, settings, {k: np.ascontiguousarray(v) for k, v in arrays.items()})

    def route(self, features: Features) -> list[Route]:
        if not self.names:
            return [Route({}, {}, 0.0) for _ in next(iter(features.values()))]
        scores = self._scores(features)
        by_view = [self._by_domain(familiarities, view, features) for view in _VIEWS]
        # Where both the row and the domain have images, they alone decide what is familiar.
        familiar = np.nan_to_num(np.where(np.isnan(by_view[1]), *by_view))
        return [self._choose(*pair) for pair in zip(scores, familiar, strict=True)]

    def costs(self, features: Features) -> np.ndarray:
        """[rows, domains]. Lower is nearer."""
        if self.settings.kind == "ridge":
            rows = features.get(self.settings.view)
            if rows is None:
                return np.zeros((len(next(iter(features.values()))), len(self.names)))
            costs: np.ndarray = -np.nan_to_num(rows).astype(np.float64) @ self.arrays["weights"]
            return costs
        text, image = (self._by_domain(gaussian_costs, view, features) for view in _VIEWS)
        seen = ~np.isnan(image).all(1, keepdims=True)
        text, image = (c - np.fmin.reduce(c, 1, keepdims=True) for c in (text, image))
        text = np.where(seen, text.clip(max=_TEXT_BESIDE_IMAGE), text)
        # A domain that never saw an image is an unlikely home for one.
        image = np.where(seen, np.nan_to_num(image, nan=1.0), 0)
        return np.asarray(np.nan_to_num(text) + image)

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

    def _scores(self, features: Features) -> np.ndarray:
        scores = -self.costs(features)
        if self.settings.kind == "gaussian":
            scores = np.exp(_SHARPNESS * (scores - scores.max(1, keepdims=True)))
            scores /= scores.sum(1, keepdims=True)
        return scores

    def _by_domain(
        self, measure: Callable[[Arrays, np.ndarray], np.ndarray], view: str, features: Features
    ) -> np.ndarray:
        """[rows, domains], with NaN where the row or the domain lacks the view."""
        values = np.full((len(next(iter(features.values()))), len(self.names)), np.nan)
        prefix = f"{view}."
        arrays = {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}
        if arrays and view in features:
            rows = present(features[view])
            measured = measure(arrays, features[view][rows].astype(np.float64))
            values[np.ix_(rows, arrays["domains"])] = measured
        return values

    def _choose(self, scores: np.ndarray, familiar: np.ndarray) -> Route:
        best, *others = np.argsort(-scores, kind="stable")[:2]
        close = [i for i in others if 0 < scores[i] > scores[best] - self.settings.blend]
        chosen = [best, *close]
        shares = (scores[chosen] / scores[chosen].sum()).round(2) if close else np.ones(1)
        return Route(
            {self.names[i]: float(s) for i, s in zip(chosen, shares, strict=True) if s}
            if familiar[best] >= 0
            else {},
            dict(zip(self.names, scores.tolist(), strict=True)),
            float(familiar[best]),
        )
