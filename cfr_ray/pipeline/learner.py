"""Taking checked domains through the stages to a release."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

from cfr_ray.configuration import Choices
from cfr_ray.data.location import Location
from cfr_ray.data.sources import DomainFiles
from cfr_ray.errors import InputError
from cfr_ray.evaluation.record import Record
from cfr_ray.method import Files, load_method
from cfr_ray.pipeline.cache import Cache
from cfr_ray.pipeline.commit import Change, commit
from cfr_ray.pipeline.encode import Encoder
from cfr_ray.pipeline.encoded_split import EncodedSplit
from cfr_ray.pipeline.lesson import plan_lesson
from cfr_ray.pipeline.locks import changing
from cfr_ray.pipeline.preflight import (
    CheckedDomain,
    Options,
    check_domains,
)
from cfr_ray.pipeline.reduce import reduce_moments
from cfr_ray.pipeline.schedule import Schedule
from cfr_ray.pipeline.train import Trained, Training, train_experts
from cfr_ray.progress import Progress
from cfr_ray.registry.manifest import Domain, Release, StoredSource, StoredTest, StoredTraining
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.store import Registry
from cfr_ray.settings import Settings
from cfr_ray.workers import has_gpu


@dataclass(frozen=True)
class _Course:
    """A domain between its encoding and its release."""

    domain: CheckedDomain
    test: EncodedSplit
    extended: Domain | None
    moments: Callable[[], Files]
    training: Training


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

    def unlearned(
        self, domains: Sequence[CheckedDomain], warnings: list[str]
    ) -> list[CheckedDomain]:
        """Leave out the domains that the agent has already, and say so."""
        head, left = self.registry.head(), []
        for domain in domains:
            known = head.manifest.domain(domain.name) if head else None
            if not (known and domain.is_in(known, self.options)):
                left.append(domain)
                continue
            self.progress.note(f"{domain.name}: already learned, so skipped")
            self._checkpoints(domain).delete_folder()  # A kill may have come just before this.
            if domain.tests_differ_from(known):
                warnings.append(
                    f"{domain.name} keeps the test rows and scorer that it was learned with. To "
                    "score others, run `cfr evaluate NAME=DATA`."
                )
                self.progress.note(f"Warning: {warnings[-1]}")
        return left

    def learn(self, wave: Sequence[CheckedDomain]) -> tuple[Release, Verdict]:
        """The paper's Algorithm 1, for domains that train side by side and are released in turn."""
        title, sequential = ", ".join(domain.name for domain in wave), self.method.sequential
        with self.cache.scratch() as scratch, ExitStack() as lock:
            encoded = Encoder(self.settings, self.method, scratch, self.progress).encode(
                f"{title}: encoding",
                [pair for d in wave for pair in ((d.train, True), (d.test, False))],
                verify=self.registry.head() is None,
            )
            if sequential:
                lock.enter_context(changing(self.registry))
            courses = [
                self._begin(*each) for each in zip(wave, encoded[::2], encoded[1::2], strict=True)
            ]
            for course, trained in zip(courses, self._train(title, courses), strict=True):
                expert, moments = trained(), course.moments()
                with nullcontext() if sequential else changing(self.registry):
                    change = self._change(course, expert, moments)
                    outcome = commit(self.registry, change, scratch, self.progress)
                self.cache.checkpoints(course.domain.name).delete_folder()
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

    def _checkpoints(self, domain: CheckedDomain) -> Location:
        return self.cache.checkpoints(domain.name) / domain.fingerprint[:16]

    def _begin(self, domain: CheckedDomain, train: EncodedSplit, test: EncodedSplit) -> _Course:
        base, known = self._current(domain)
        old = known if self.options.extend else None
        earlier = base.artifacts.weights(old.moments, "moments") if base and old else None
        moments = reduce_moments(train, domain.train.subjects, earlier)
        lesson = plan_lesson(self.method, domain.name, domain.train, train, base, old is not None)
        # A checkpoint fits only the very same training, down to the number of workers.
        same = repr((domain.settings.backbone, domain.settings.train, lesson))
        folder = self._checkpoints(domain) / hashlib.sha256(same.encode()).hexdigest()[:16]
        training = Training(domain.settings, lesson, train.rows, folder)
        return _Course(domain, test, old, moments, training)

    def _train(self, title: str, courses: Sequence[_Course]) -> list[Callable[[], Trained]]:
        if adapter := self.options.adapter:
            return [lambda: Trained({"expert": adapter})]
        trainings = [course.training for course in courses]
        steps = sum(Schedule(len(each.rows), each.settings.train).steps for each in trainings)
        with self.progress.stage(f"{title}: training", steps) as advance:
            futures = train_experts(trainings, advance)
            futures[0].result()
        return [future.result for future in futures]

    def _change(self, course: _Course, trained: Trained, moments: Files) -> Change:
        domain, test, extended = course.domain, course.test, course.extended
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
