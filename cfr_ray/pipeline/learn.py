"""`learn`: check every domain, then take each through the stages to a release."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from cfr_ray.cluster import Workers, has_gpu, ray_session
from cfr_ray.configuration import Choices
from cfr_ray.data.location import Location
from cfr_ray.data.sources import DomainFiles
from cfr_ray.errors import InputError
from cfr_ray.evaluation.record import Record
from cfr_ray.method import Files, load_method
from cfr_ray.pipeline.cache import Cache
from cfr_ray.pipeline.commit import Change, commit
from cfr_ray.pipeline.encode import EncodedSplit, encode
from cfr_ray.pipeline.lesson import plan_lesson
from cfr_ray.pipeline.preflight import (
    CheckedDomain,
    Options,
    check_domains,
    locate,
    refuse_conflict,
)
from cfr_ray.pipeline.reduce import reduce_moments
from cfr_ray.pipeline.schedule import Schedule
from cfr_ray.pipeline.train import Trained, train_expert
from cfr_ray.progress import Progress
from cfr_ray.registry.manifest import Domain, Release, StoredSource, StoredTest, StoredTraining
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.store import CHAMPION, Registry
from cfr_ray.settings import Settings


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
    with ExitStack() as stack:
        for domain in domains:
            # Another run of the same domain would share its checkpoints, so it goes first.
            with registry.home.lock(f"domain-{registry.agent}.{domain.name}"):
                head = registry.head()
                known = head.manifest.domain(domain.name) if head else None
                if known and domain.is_in(known, options):
                    progress.note(f"{domain.name}: already learned, so skipped")
                    if domain.tests_differ_from(known):
                        warnings.append(
                            f"{domain.name} keeps the test rows and scorer that it was learned "
                            "with. To score others, run `cfr evaluate NAME=DATA`."
                        )
                        progress.note(f"Warning: {warnings[-1]}")
                    continue
                stack.enter_context(ray_session())
                outcome = learner.learn(domain)
                learned.append(domain.name)
    if outcome is None:
        head = registry.head()
        assert head is not None
        served = registry.aliases().get(CHAMPION) == head.number
        outcome = head, Verdict(served, "everything was already learned")
    return Learned(*outcome, learned, warnings)


class Learner:
    def __init__(
        self, registry: Registry, choices: Choices, options: Options, progress: Progress
    ) -> None:
        self.registry, self.choices, self.options = registry, choices, options
        self.progress, self.start = progress, registry.head()
        if self.start:
            self._first_defaults = self.start.manifest.defaults
        else:
            from cfr_ray.hub import pin

            defaults = choices.for_new_agent(has_gpu)
            self._first_defaults = defaults.model_copy(update={"backbone": pin(defaults.backbone)})
        self.settings = self._resolve(self.start)[0]
        self.method = load_method(self.settings)
        if options.adapter:
            self.method.check_adapter(options.adapter)
        self.cache = Cache(registry.home, registry.agent, self.settings)

    def check(self, located: Mapping[str, DomainFiles]) -> tuple[list[CheckedDomain], list[str]]:
        self.choices.refuse_other_domains(located)
        own = {name: self.choices.for_domain(self.settings, name) for name in located}
        domains, warnings = check_domains(located, own, self.method, self.options, self.progress)
        for warning in warnings:
            self.progress.note(f"Warning: {warning}")
        return domains, warnings

    def learn(self, domain: CheckedDomain) -> tuple[Release, Verdict]:
        """The paper's Algorithm 1, for one domain."""
        settings, stage = domain.settings, self.progress.stage
        Workers.plan(settings, settings.train.workers, "train.workers")
        with self.cache.scratch() as scratch, ExitStack() as lock:
            with stage(f"{domain.name}: encoding", len(domain.train) + len(domain.test)) as advance:
                splits = (domain.train, True), (domain.test, False)
                verify = self.registry.head() is None
                train, test = encode(settings, splits, scratch, advance, verify=verify)
            if self.method.sequential:
                lock.enter_context(self.registry.lock())
            base, known = self._current(domain)
            extended = known if self.options.extend else None
            earlier = (
                base.artifacts.weights(extended.moments, "moments") if base and extended else None
            )
            moments = reduce_moments(train, domain.train.subjects, earlier)
            trained = self._train(domain, train, base, extended)
            if not self.method.sequential:
                lock.enter_context(self.registry.lock())
            change = self._change(domain, trained, moments, test, extended)
            outcome = commit(self.registry, change, scratch, self.progress)
        self.cache.checkpoints(domain.name).delete_folder()
        return outcome

    def _resolve(self, base: Release | None) -> tuple[Settings, Settings]:
        if base is None:
            return self.choices.resolve(self._first_defaults, new=True)
        first, stored = self._first_defaults, base.manifest.defaults
        if (first.method, first.backbone) != (stored.method, stored.backbone):
            raise InputError("Another run gave this agent a different backbone meanwhile.")
        return self.choices.resolve(stored, new=self.start is None)

    def _current(self, domain: CheckedDomain) -> tuple[Release | None, Domain | None]:
        """The release to build on now. What changed since the start is kept, never undone."""
        base = self.registry.head()
        now, then = (r.manifest.domain(domain.name) if r else None for r in (base, self.start))
        if (now and now.trainings) != (then and then.trainings):
            raise InputError(
                f"{domain.name} was changed by another command meanwhile, so nothing was released."
            )
        return base, now

    def _train(
        self, domain: CheckedDomain, train: EncodedSplit, base: Release | None, old: Domain | None
    ) -> Trained:
        if self.options.adapter:
            return Trained({"expert": self.options.adapter})
        lesson = plan_lesson(self.method, domain.name, domain.train, train, base, old is not None)
        # A checkpoint fits only the very same training, down to the number of workers.
        settings = domain.settings
        same = repr((domain.fingerprint, settings.backbone, settings.train, lesson))
        folder = (
            self.cache.checkpoints(domain.name) / hashlib.sha256(same.encode()).hexdigest()[:16]
        )
        steps = Schedule(len(domain.train), settings.train).steps
        with self.progress.stage(f"{domain.name}: training", steps) as advance:
            return train_expert(settings, lesson, train.rows, folder, advance)

    def _change(
        self,
        domain: CheckedDomain,
        trained: Trained,
        moments: Files,
        test: EncodedSplit,
        extended: Domain | None,
    ) -> Change:
        self.registry.create()
        base, known = self._current(domain)
        write = self.registry.artifacts.write
        training = StoredTraining(
            uri=str(domain.files.location),
            seed=domain.settings.train.seed,
            checksum=domain.train.checksum,
            fingerprint=domain.fingerprint,
            seconds=trained.seconds,
        )
        tests = {stored.checksum: stored for stored in (extended.tests if extended else ())}
        if len(domain.test):
            tests[domain.test.checksum] = self._store_test(domain, test)
        entry = Domain(
            name=domain.name,
            rows=len(domain.train) + (extended.rows if extended else 0),
            trainings=(*(extended.trainings if extended else ()), training),
            expert=write(trained.weights["expert"]),
            moments=write(moments),
            tests=tuple(tests.values()),
            description=domain.settings.data.description or (known.description if known else None),
        )
        domains = {d.name: d for d in (base.manifest.domains if base else ())} | {entry.name: entry}
        shared = trained.weights.get("shared")
        verb = "extend" if extended else "replace" if known else "learn"
        settings, defaults = self._resolve(base)
        return Change(
            f"{verb} {domain.name}",
            base,
            self.choices.for_domain(settings, domain.name),
            defaults,
            domains=tuple(domains.values()),
            shared=write(shared) if shared else base.manifest.shared if base else None,
            learned=domain.name,
            encoded_tests={domain.test.checksum: test.rows},
            losses=trained.losses,
            skipped_rows=domain.skipped_rows,
        )

    def _store_test(self, domain: CheckedDomain, test: EncodedSplit) -> StoredTest:
        record, data = Record.of(test.features(), domain.test), domain.settings.reading
        root = data.images and str(Location.of(data.images))
        return StoredTest(
            sources=tuple(
                StoredSource(uri=str(source.location), is_tree=source.is_tree, split=source.split)
                for source in (domain.files.train if data.holdout else domain.files.test)
            ),
            data=data.model_copy(update={"images": root}),
            checksum=domain.test.checksum,
            features=self.registry.artifacts.write(record.dump_features()),
            answers=self.registry.artifacts.write(record.dump_answers()),
        )
