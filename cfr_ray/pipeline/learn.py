"""`learn`: check every domain, then learn the new ones, as many at once as there is room for."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from cfr_ray.cluster import ray_session
from cfr_ray.configuration import Choices
from cfr_ray.pipeline.learner import Learner
from cfr_ray.pipeline.locks import exclusive
from cfr_ray.pipeline.preflight import (
    CheckedDomain,
    Options,
    locate,
    refuse_conflict,
)
from cfr_ray.progress import Progress
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.store import CHAMPION, Registry
from cfr_ray.workers import Workers, room


@dataclass(frozen=True)
class Learned:
    release: Release
    verdict: Verdict
    learned: list[str]
    warnings: list[str]


def learn(
    registry: Registry,
    arguments: Sequence[str | os.PathLike[str]],
    choices: Choices,
    options: Options,
    progress: Progress,
) -> Learned:
    located = locate(arguments, options)
    learner = Learner(registry, choices, options, progress)
    domains, warnings = learner.check(located)
    for domain in domains:
        refuse_conflict(domain, learner.start, options)
    learner.cache.clear_dead_runs()
    learned, outcome = [], None
    if pending := learner.unlearned(domains, warnings):
        with ray_session():
            for wave in _waves(pending, 1 if learner.method.sequential else room(learner.settings)):
                with ExitStack() as locks:
                    # Another run of the same domain would share its checkpoints, so it goes first.
                    for name in sorted(domain.name for domain in wave):
                        lock = exclusive(registry.home, f"domain-{registry.agent}.{name}")
                        locks.enter_context(lock)
                    if wave := learner.unlearned(wave, warnings):
                        outcome = learner.learn(wave)
                        learned += [domain.name for domain in wave]
    if outcome is None:
        head = registry.head()
        assert head is not None
        served = registry.aliases().get(CHAMPION) == head.number
        outcome = head, Verdict(served, "everything was already learned")
    return Learned(*outcome, learned, warnings)


def _waves(domains: Sequence[CheckedDomain], slots: int) -> list[list[CheckedDomain]]:
    """Cut into runs of domains whose workers fit side by side."""
    waves: list[list[CheckedDomain]] = []
    taken = slots
    for domain in domains:
        size = Workers.for_training(domain.settings).slots(domain.settings)
        if taken + size > slots:
            waves.append([])
            taken = 0
        waves[-1].append(domain)
        taken += size
    return waves
