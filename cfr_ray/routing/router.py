"""A solved router: features in, a choice of expert out."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from threadpoolctl import threadpool_limits

from cfr_ray.config.plugins import ROUTERS
from cfr_ray.errors import SettingsError
from cfr_ray.routing.familiarity import distances, solve_familiarity
from cfr_ray.routing.instructions import instruction_of, selected
from cfr_ray.routing.judgement import Judge, Judgement
from cfr_ray.routing.kind import VIEWS, Arrays, Domains, RouterKind, in_view, row_count, stacked
from cfr_ray.routing.linalg import algebra_for
from cfr_ray.routing.moments import Features, Moments, PackedMoments, present
from cfr_ray.routing.pins import Pin, load_pins, pinned, solve_pins

if TYPE_CHECKING:
    from cfr_ray.config.settings import RouterSettings, Settings
from cfr_ray.data.weights import Weights

_ABOUT_ITS_IMAGES = 0.6
"""The cosine distance up to which a question with no image is taken to be meant for a domain."""

MomentsReader = Callable[[], Mapping[str, Moments]]


def kind_of(settings: RouterSettings) -> RouterKind:
    kind: RouterKind = ROUTERS.load(settings.kind)(settings)
    return kind


def require_view(settings: RouterSettings, domain: str, views: Collection[str]) -> None:
    if (view := kind_of(settings).required_view()) and view not in views:
        raise SettingsError(
            f"router.view: {domain} has no {view} view, which router.kind={settings.kind} reads. "
            f"It has: {', '.join(sorted(views))}. Set router.view to one of those, or learn the "
            "domain under this router, with --replace if it is known."
        )


@dataclass(frozen=True)
class Route:
    shares: dict[str, float]
    """The experts that answer, the largest share first. Empty for the plain backbone."""
    scores: dict[str, float]
    familiarity: float
    leans: bool = False
    """Whether its last turn is a follow-up, so that the turn before was routed."""
    candidate: str | None = None
    """The domain that was named or had the top score. `familiarity` and the flags are for it."""
    other_question: bool = False
    """Whether the question beside its image differs from those that the domain was taught."""
    lacks_image: bool = False
    """Whether it is meant for the domain, and has no image."""
    remoteness: float = 0.0
    """How far it lies from the domain: 0 at the typical distance, and 1 at the limit."""
    refused: bool = False
    """Whether it gets the refusal, even where the plain backbone answers what is unfamiliar."""

    @property
    def certainty(self) -> float:
        """The chance that its expert is the right one, if the scores say."""
        scores = self.scores.values()
        are_chances = min(scores, default=-1) >= 0 and abs(sum(scores) - 1) < 1e-6
        return max(scores) if are_chances else 1.0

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
    """Its kind's, and familiarity's `VIEW.NAME`. `VIEW.domains` says which have the view."""

    @classmethod
    def solve(
        cls,
        domains: Mapping[str, MomentsReader],
        settings: RouterSettings,
        *,
        own: Mapping[str, RouterSettings] = {},
        gpu: bool = False,
        order: Sequence[str] | None = None,
        memo: dict[Any, Any] | None = None,
    ) -> Router:
        """Sum in name order on one thread, so that the bits never depend on the learning order.

        `own` has the settings of the domains that have their own.
        `order` sums only those domains, and in that order, to measure whether it would matter.
        With `gpu`, the sums stay on the CPU, and torch decomposes them on the current CUDA device.
        """
        names, algebra = tuple(order or sorted(domains)), algebra_for(gpu=gpu)
        familiar: dict[str, dict[str, Arrays]] = {}
        instructions: dict[str, np.ndarray] = {}
        pins: dict[str, Features] = {}

        def read(name: str) -> Mapping[str, Moments]:
            """The first reading of a domain also solves its familiarity."""
            moments = domains[name]()
            if name not in familiar:
                require_view(settings, name, moments.keys())
                rate = own.get(name, settings).reject_rate
                views = moments.keys() & VIEWS
                familiar[name] = {v: solve_familiarity(moments[v], rate, algebra) for v in views}
                if (instruction := instruction_of(moments)) is not None:
                    instructions[name] = instruction
                pins[name] = load_pins(moments.files) if isinstance(moments, PackedMoments) else {}
            return moments

        with threadpool_limits(1):
            stream = Domains(names, lambda: map(read, names), gpu, memo)
            arrays = kind_of(settings).solve(stream) if names else {}
            for name in set(names) - familiar.keys():
                read(name)
        arrays |= _stacked([familiar[name] for name in names])
        arrays |= solve_pins([pins[name] for name in names])
        if any(by_name := [own.get(name, settings).by_name for name in names]):
            arrays["by_name"] = np.array(by_name)
        if instructions:
            none = np.zeros_like(next(iter(instructions.values())))
            arrays["system.axes"] = np.stack([instructions.get(name, none) for name in names])
        return cls(names, settings, {k: np.ascontiguousarray(v) for k, v in arrays.items()})

    def route(self, features: Features, named: str | None = None) -> list[Route]:
        """Choose each row's expert, or none for an unfamiliar row. `named` takes every row."""
        if not self.names or (named is None and len(self.by_name) == len(self.names)):
            return [
                Route({named: 1.0} if named else {}, {}, 0.0) for _ in range(row_count(features))
            ]
        forced = None if named is None else self.names.index(named)
        judged, leans = self._judge.conversations(features, forced)
        has_image = present(features["image"]) if "image" in features else np.zeros_like(leans)
        allowed = ~self._judge.by_name if forced is None else np.array(self.names) == named
        pins, routes = pinned(self.arrays, features, allowed), []
        for row, follows in enumerate(leans.tolist()):
            if row in pins:
                routes.append(self._pinned(judged, row, pins[row]))
            else:
                routes.append(self._choose(judged, row, forced, follows, bool(has_image[row])))
        return routes

    @cached_property
    def by_name(self) -> frozenset[str]:
        """The domains that take a row only if they are named."""
        return frozenset(self.names[at] for at in np.flatnonzero(self.arrays.get("by_name", [])))

    def similarity(self, domain: str, texts: np.ndarray) -> np.ndarray:
        """The cosine of each of these embedded texts to the nearest of the domain's centres."""
        found = in_view(distances, "text", self._judge.arrays, {"text": texts}, len(self.names))
        return np.asarray(1 - found[:, self.names.index(domain)])

    def has_images(self, domain: str) -> bool:
        views = self.arrays.get("image.domains")
        return views is not None and bool(views[self.names.index(domain)])

    def overlaps(self, features: Features) -> dict[str, float]:
        """For each domain, the share of these rows that could be typical rows of its own."""
        typical = self._judge.conversations(features)[0].typical
        shares = zip(self.names, typical.mean(0).tolist(), strict=True)
        return {name: share for name, share in shares if name not in self.by_name}

    def selected_by_system(self, features: Features) -> set[str]:
        """The domains whose system prompt most of these rows have."""
        if "system.axes" not in self.arrays:
            return set()
        shares = selected(self.arrays["system.axes"], features["system"]).mean(0)
        return {name for name, share in zip(self.names, shares, strict=True) if share > 0.5}

    @property
    def reads_prompt(self) -> bool:
        return kind_of(self.settings).reads_prompt

    def costs(self, features: Features) -> np.ndarray:
        """[rows, domains]. Lower is nearer."""
        scoring = self._judge.kind.score(self._judge.arrays, features, len(self.names))
        return -scoring.scores if scoring.costs is None else scoring.costs

    @property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.arrays):
            digest.update(self.arrays[name].tobytes())
        return digest.hexdigest()

    def dump(self) -> dict[str, bytes]:
        return {
            "router.json": json.dumps({"names": self.names}, indent=1).encode(),
            "router.safetensors": safetensors.numpy.save(self.arrays),
        }

    @classmethod
    def load(cls, files: Mapping[str, bytes], settings: RouterSettings) -> Router:
        names = tuple(json.loads(files["router.json"])["names"])
        return cls(names, settings, safetensors.numpy.load(files["router.safetensors"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Router, (self.names, self.settings, self.arrays)  # Without the float64 copies.

    @cached_property
    def _judge(self) -> Judge:
        """With the arrays in float64, to which NumPy would convert them again for each product."""
        arrays = {
            k: a.astype(float) if a.dtype == np.float32 else a for k, a in self.arrays.items()
        }
        return Judge(kind_of(self.settings), arrays, len(self.names))

    def _pinned(self, judged: Judgement, row: int, pin: Pin) -> Route:
        at, familiarity = pin.domain, float(judged.familiarity[row, pin.domain])
        name, scores = self.names[at], self._shown(np.eye(1, len(self.names), at)[0], at)
        if pin.refused:
            return Route({}, scores, familiarity, candidate=name, refused=True)
        return Route({name: 1.0}, scores, max(0.0, familiarity), candidate=name)

    def _choose(
        self, judged: Judgement, row: int, named: int | None, leans: bool, has_image: bool
    ) -> Route:
        scores = judged.scores[row]
        at = int(scores.argmax()) if named is None else named
        familiarity = float(judged.familiarity[row, at])
        shares = {self.names[at]: 1.0}
        if named is None:
            shares = self._blend(scores) if familiarity >= 0 or judged.selected[row, at] else {}
        is_meant = bool(shares)
        if not (shares or has_image):  # It may be about a domain's images, in other words.
            text_distances = np.nan_to_num(judged.text_distances[row], nan=np.inf)
            text_distances[self._judge.by_name] = np.inf
            nearest = int(text_distances.argmin())
            if self.has_images(self.names[nearest]) and text_distances[nearest] < _ABOUT_ITS_IMAGES:
                at, is_meant = nearest, True
        return Route(
            shares,
            self._shown(scores, at),
            familiarity,
            leans,
            self.names[at],
            other_question=bool(judged.other_question[row, at]),
            lacks_image=is_meant and not has_image,
            remoteness=float(judged.remoteness[row, at]),
        )

    def _shown(self, scores: np.ndarray, candidate: int) -> dict[str, float]:
        """A `by_name` domain competes with no other."""
        if self.names[candidate] in self.by_name:
            return {self.names[candidate]: 1.0}
        pairs = zip(self.names, scores.tolist(), strict=True)
        return {name: score for name, score in pairs if name not in self.by_name}

    def _blend(self, scores: np.ndarray) -> dict[str, float]:
        """The expert with the top score, and the next if it is within `router.blend`."""
        best, *others = np.argsort(-scores, kind="stable")[:2].tolist()
        close = [at for at in others if 0 < scores[at] > scores[best] - self.settings.blend]
        if not close:
            return {self.names[best]: 1.0}
        pair = scores[[best, *close]]
        shares = zip([best, *close], (pair / pair.sum()).round(2).tolist(), strict=True)
        return {self.names[at]: share for at, share in shares if share}


def solve_stored(domains: Mapping[str, Weights], settings: Settings, gpu: bool = False) -> Router:
    """Solve a router from each domain's stored moments, reading one domain at a time."""
    readers = {name: partial(_unpacked, moments) for name, moments in domains.items()}
    return Router.solve(readers, settings.router, own=settings.own_routers, gpu=gpu)


def _unpacked(moments: Weights) -> PackedMoments:
    return PackedMoments(moments.read())


def _stacked(domains: Sequence[Mapping[str, Arrays]]) -> Iterator[tuple[str, np.ndarray]]:
    """From each domain's arrays by view to the router's `VIEW.NAME` arrays."""
    for view in VIEWS:
        if having := [each[view] for each in domains if view in each]:
            yield f"{view}.domains", np.array([view in each for each in domains])
            for key in having[0]:
                yield f"{view}.{key}", stacked([each[key] for each in having])
