"""What a replica answers from when a key is limited to some domains."""

import asyncio
import logging
from collections.abc import Collection, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

from cfr_ray.errors import CfrError
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.registry.home import Home
from cfr_ray.registry.keys import read_keys
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.some_domains import only_domains
from cfr_ray.routing.router import Router
from cfr_ray.serving.protocol import ApiError

logger = logging.getLogger("ray.serve")


class DomainViews:
    """Keeps a router for each set of domains that a key has."""

    def __init__(self, home: Home, agent: str) -> None:
        self._registry = None
        if not home.is_export:
            from cfr_ray.registry.store import Registry  # An export is served without MLflow.

            self._registry = Registry(home, agent)
        self._releases = WeakKeyDictionary[Router, Release]()
        """By their whole routers, so that each lasts as long as its expert set does."""
        self._routers: dict[Hashable, Router] = {}
        self._thread = ThreadPoolExecutor(1, "routers")

    def adopt(self, release: Release, experts: ExpertSet) -> None:
        self._releases[experts.router] = release

    async def view(self, experts: ExpertSet, domains: Collection[str] | None) -> ExpertSet:
        """Return the expert set as if its release had learned only these domains."""
        if domains is None:
            return experts
        release = only_domains(self._releases[experts.router], domains)
        router = self._routers.get(_inputs(release))
        if router is None:
            loop = asyncio.get_running_loop()
            try:
                router = await loop.run_in_executor(self._thread, self._router, release, experts)
            except CfrError as error:
                logger.warning("The router of a key's domains cannot be solved: %s", error)
                message = "The server cannot load this key's domains. Try again."
                raise ApiError(503, "domains_unavailable", message) from None
        return replace(
            experts,
            router=router,
            experts={name: each for name, each in experts.experts.items() if name in domains},
            merged_into=release.manifest.merged_into,
        )

    def poll(self, served: Iterable[ExpertSet]) -> None:
        """Solve each key's router ahead of an MLflow outage, and drop those that no key needs."""
        if self._registry is None:
            return
        with suppress(Exception):  # The follower reports an outage, and `view` any other fault.
            keys = read_keys(self._registry).keys.values()
            sets = {key.domains for key in keys if key.domains is not None}
            needed = set()
            for experts in served:
                for domains in sets:
                    release = only_domains(self._releases[experts.router], domains)
                    self._router(release, experts)
                    needed.add(_inputs(release))
            for unused in self._routers.copy().keys() - needed:
                del self._routers[unused]

    def _router(self, release: Release, whole: ExpertSet) -> Router:
        inputs = _inputs(release)
        if (router := self._routers.get(inputs)) is None:
            has_all = len(release.manifest.domains) == len(whole.experts)
            router = self._routers[inputs] = whole.router if has_all else release.router()
        return router


def _inputs(release: Release) -> Hashable:
    """Return all that a router is solved from, which a change to another domain leaves alone."""
    settings = release.manifest.settings
    domains = tuple(
        (domain.name, domain.moments, settings.router_for(domain.name).model_dump_json())
        for domain in release.manifest.domains
    )
    return domains, settings.router.model_dump_json()
