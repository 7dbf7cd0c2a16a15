"""`evaluate --orders`: the metrics in other learning orders, from stored moments alone."""

import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cache, partial
from statistics import fmean, pstdev

from threadpoolctl import threadpool_limits

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.errors import InputError
from cfr_ray.evaluation.metrics import continual_metrics
from cfr_ray.evaluation.record import Score
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.scoring import outcomes, scorer_of
from cfr_ray.results import Orders, Spread
from cfr_ray.routing.moments import PackedMoments
from cfr_ray.routing.router import Route, Router, kind_of
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor
from cfr_ray.runtime.process import cores
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.answer import TestSet, answer_lacking

MAX_ORDERS = 5040
Order = tuple[str, ...]
Routes = dict[TestSet, list[Route]]


def choose_orders(names: Sequence[str], wanted: int | str) -> list[Order]:
    """All orders, or a seeded sample of them."""
    possible, text = math.factorial(len(names)), str(wanted).lower()
    count = possible if text == "all" else int(text) if text.isdecimal() and len(text) < 10 else 0
    if not 0 < min(count, possible) <= MAX_ORDERS:
        raise InputError(f"--orders: give a number from 1 to {MAX_ORDERS}, or all up to 7 domains.")
    if count >= possible:
        return list(itertools.permutations(names))
    chance, orders = random.Random(0), {tuple(names): None}
    while len(orders) < count:
        orders[tuple(chance.sample(names, len(names)))] = None
    return list(orders)


def evaluate_orders(
    home: Home,
    agent: str,
    release: Release,
    wanted: int | str,
    requested: RequestedSettings,
    executor: Executor,
    progress: Progress,
) -> Orders:
    manifest, expert_set = release.manifest, release.expert_set()
    if manifest.shared:
        raise InputError(
            "--orders: the weights that the experts share would need training in each order."
        )
    tested = {domain.name: domain for domain in manifest.domains if domain.tests}
    if not tested:
        raise InputError("--orders: no domain has test rows.")
    orders = choose_orders([domain.name for domain in manifest.domains], wanted)
    store = Cache(home, agent, manifest.settings)
    with store.scratch() as scratch:
        context = Context(executor, scratch, progress)
        tests = {
            name: [
                TestSet.stored(context, release, name, test, store.answers(test.checksum))
                for test in domain.tests
            ]
            for name, domain in tested.items()
        }
        stages = _stages(orders, every=kind_of(manifest.settings.router).solves_quickly)
        routes = _route(release, list(dict.fromkeys(stages.values())), tests, progress)
        for stage in routes.values():
            for test, chosen in stage.items():
                test.want(expert_set, chosen)
        every_test = [test for each in tests.values() for test in each]
        answer_lacking(context, manifest.settings, expert_set, every_test)
    scorers = {name: scorer_of(domain, requested) for name, domain in tested.items()}

    @cache
    def score(stage: Order, name: str) -> Score:
        found = [o for t in tests[name] for o in outcomes(t.record, expert_set, routes[stage][t])]
        return Score.of(name, found, scorers[name])

    def metrics(order: Order) -> dict[str, float | None]:
        so_far = [stages[order[:count]] for count in range(1, len(order) + 1)]
        rows = [{n: score(stage, n).accuracy for n in stage if n in tests} for stage in so_far]
        return continual_metrics(list(zip(order, rows, strict=True)))

    return Orders(
        count=len(orders),
        routing=_spreads({n: score(order, n).routing for n in tests} for order in orders),
        accuracy=_spreads({n: score(order, n).accuracy for n in tests} for order in orders),
        metrics=_spreads(map(metrics, orders)),
        rows_routed_differently=sum(
            len({route.expert for route in row}) > 1
            for test in every_test
            for row in zip(*(routes[order][test] for order in orders), strict=True)
        ),
        unanswered=max(sum(score(s, n).unanswered for n in s if n in tests) for s in routes),
    )


def _stages(orders: Sequence[Order], *, every: bool) -> dict[Order, Order]:
    """For each prefix of an order, the order in which its moments are summed.

    A whole order is summed in its own order. Unless `every` is set, shorter prefixes that have the
    same domains share the router of the first of them.
    """
    stages: dict[Order, Order] = {}
    first: dict[frozenset[str], Order] = {}
    for order in orders:
        for prefix in (order[:count] for count in range(1, len(order) + 1)):
            own = every or prefix == order
            stages[prefix] = prefix if own else first.setdefault(frozenset(prefix), prefix)
    return stages


def _route(
    release: Release, stages: list[Order], tests: Mapping[str, list[TestSet]], progress: Progress
) -> dict[Order, Routes]:
    domains, settings = release.manifest.domains, release.manifest.settings.router
    moments = {d.name: partial(copy, PackedMoments(release.moments(d).read())) for d in domains}
    own, expert_set = release.manifest.settings.own_routers, release.expert_set()
    memo: dict[object, object] = {}
    distinct: dict[object, Route] = {}  # Scores are dropped: there may be millions of routes.

    def bare(route: Route) -> Route:
        route = expert_set.checked(route)
        if expert_set.min_confidence(route):  # Its confidence decides, and needs all of the route.
            return route
        kept = Route(
            route.shares, {str(route.nearest): 1.0}, 0.0, route.leans, refused=route.refused
        )
        key = route.nearest, route.leans, route.refused, *route.shares.items()
        return distinct.setdefault(key, kept)

    def route(order: Order) -> Routes:
        router = Router.solve(
            moments,
            settings,
            own=own,
            order=order,
            memo=memo if len(order) == len(domains) else None,
        )
        named = {name: name if name in router.by_name else None for name in order}
        return {
            test: [*map(bare, router.route(test.record.features, named[name]))]
            for name in order
            for test in tests.get(name, ())
        }

    routes = {}
    with (
        progress.stage("Solving in each order", len(stages)) as advance,
        threadpool_limits(1),
        ThreadPoolExecutor(min(cores(), 8)) as pool,
    ):
        for order, found in zip(stages, pool.map(route, stages), strict=True):
            routes[order] = found
            advance(1)
    return routes


def _spreads(rows: Iterable[Mapping[str, float | None]]) -> dict[str, Spread]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for key, value in row.items():
            if value is not None:
                columns.setdefault(key, []).append(value)
    return {key: Spread(mean=fmean(v), deviation=pstdev(v)) for key, v in columns.items()}
