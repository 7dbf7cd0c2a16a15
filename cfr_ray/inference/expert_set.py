"""A release as the engine needs it."""

from collections.abc import Mapping
from dataclasses import dataclass

from cfr_ray.data.weights import Mix, Weights
from cfr_ray.errors import NotFoundError
from cfr_ray.routing.router import Route, Router

AUTO, BASE = "auto", "base"


@dataclass(frozen=True)
class ExpertSet:
    """One release's experts and router. A request keeps its own, so it never mixes two releases."""

    release: int
    router: Router
    experts: Mapping[str, Weights]
    max_tokens: int
    """The longest answer, unless a request says otherwise."""

    def require(self, expert: str) -> None:
        if expert not in (AUTO, BASE, *self.experts):
            known = ", ".join((AUTO, BASE, *self.experts))
            raise NotFoundError(f"No expert is named {expert!r:.120}. Choose from: {known}.")

    def mix(self, route: Route) -> Mix:
        return tuple((self.experts[name], share) for name, share in route.shares.items())
