"""The steps of `learn`, each with its locks, its use of the cache and its way of resuming."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Self

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.location import Location
from cfr_ray.data.sources import DomainFiles
from cfr_ray.data.weights import Files
from cfr_ray.errors import ChangedMeanwhileError, InputError
from cfr_ray.methods.base import TrainingData
from cfr_ray.registry.damage import is_damaged
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.store import CHAMPION, Registry
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor, Pending, TrainingPlan
from cfr_ray.runtime.locks import changing, exclusive
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.commit import commit
from cfr_ray.stages.encode import encode
from cfr_ray.stages.encoded_split import read_features
from cfr_ray.stages.reduce import reduce_moments
from cfr_ray.stages.train import train_experts
from cfr_ray.training.result import TrainingResult
from cfr_ray.workflows.new_domain import EncodedDomain, change_for
from cfr_ray.workflows.preflight import (
    CallSettings,
    CheckedDomain,
    LearnFlags,
    check_domains,
    import_adapter,
    refuse_conflict,
    refuse_missing_view,
)

_COMMIT_ATTEMPTS = 3


@dataclass(frozen=True)
class LearnResult:
    release: Release
    verdict: Verdict
    learned: list[str]
    warnings: list[str]
    usages: dict[str, Usage]


class LearnSteps:
    """One `learn`. Leaving its `with` block frees its locks and deletes its rows from the cache."""

    def __init__(
        self,
        registry: Registry,
        located: Mapping[str, DomainFiles],
        requested: RequestedSettings,
        flags: LearnFlags,
        executor: Executor,
        progress: Progress,
    ) -> None:
        self._registry, self._located, self._flags = registry, located, flags
        self._executor, self._progress = executor, progress
        self._call = CallSettings(registry.head(), requested, executor.has_gpu)
        self._sequential = self._call.common.spec.sequential
        self._cache = Cache(registry.home, registry.agent, self._call.common)
        self._whole_call, self._this_group = ExitStack(), ExitStack()
        self._base = self._call.start
        """The release that the newest training started from."""
        self._outcome: tuple[Release, Verdict] | None = None
        self._learned: list[str] = []
        self._warnings: list[str] = []
        self._usages: dict[str, Usage] = {}
        self._adapter: Files | None = None

    def __enter__(self) -> Self:
        scratch = self._whole_call.enter_context(self._cache.scratch())
        self._context = Context(self._executor, scratch, self._progress)
        self._whole_call.enter_context(self._this_group)
        return self

    def __exit__(self, *_: object) -> None:
        self._whole_call.close()

    def check(self) -> list[CheckedDomain]:
        """Find every problem of every domain, while the workers start."""
        call, flags = self._call, self._flags
        likely = [s for name, s in call.by_domain(self._located).items() if self._may_train(name)]
        self._executor.warm_up(call.common, likely[: self._group_size(likely)] if likely else [])
        if flags.adapter:
            self._adapter, self._warnings = import_adapter(
                self._context, call.common, flags.adapter
            )
            for warning in self._warnings:
                self._progress.note(f"Warning: {warning}")
        domains, warnings = check_domains(self._context, self._located, call, flags)
        self._warnings += warnings
        self._usages = {domain.name: domain.usage for domain in domains}
        for domain in domains:
            refuse_conflict(domain, call.start, flags)
        refuse_missing_view(domains, call, flags)
        return domains

    def unlearned(self, domains: Sequence[CheckedDomain]) -> Iterator[list[CheckedDomain]]:
        """Yield the domains that are still to be learned, in groups that can train at once."""
        left, home, agent = self._without_known(domains), self._registry.home, self._registry.agent
        while left:
            size = self._group_size([domain.settings for domain in left])
            group, left = left[:size], left[size:]
            # Another run of the same domain would share its checkpoints, so wait for that to end.
            for name in sorted(domain.name for domain in group):
                lock = exclusive(home, f"domain-{agent}.{name}", self._executor.stop_workers)
                self._this_group.enter_context(lock)
            if group := self._without_known(group):
                yield group
            self._this_group.close()

    def encode(self, domains: Sequence[CheckedDomain]) -> list[EncodedDomain]:
        splits = encode(
            self._context,
            self._call.common,
            f"{_title(domains)}: encoding",
            [pair for domain in domains for pair in ((domain.train, True), (domain.test, False))],
            verify=self._registry.head() is None,
        )
        for split in splits:
            self._this_group.callback(split.rows.folder.delete_folder)
        return [
            EncodedDomain(*each) for each in zip(domains, splits[::2], splits[1::2], strict=True)
        ]

    def reduce_moments(self, encoded: Sequence[EncodedDomain]) -> list[Pending[Files]]:
        """Begin the sums, which go on during training."""
        base, sums = self._registry.head(), []
        for each in encoded:
            old = self._extended(each.domain, base)
            earlier = base.moments(old) if base and old else None
            sums.append(
                reduce_moments(self._executor, each.train, each.domain.train.subjects, earlier)
            )
        return sums

    def train_experts(self, encoded: Sequence[EncodedDomain]) -> Iterable[TrainingResult]:
        """An interrupted training goes on from its checkpoint."""
        if self._sequential:  # The release that it trains on must still be the newest afterwards.
            self._this_group.enter_context(changing(self._registry, self._executor.stop_workers))
        self._base = self._registry.head()
        if adapter := self._adapter:
            return [TrainingResult({"expert": adapter})]
        title = _title([each.domain for each in encoded])
        return train_experts(self._context, title, [self._plan(each) for each in encoded])

    def solve_and_release(
        self,
        encoded: Sequence[EncodedDomain],
        moments: Sequence[Pending[Files]],
        experts: Iterable[TrainingResult],
    ) -> None:
        """One release for each domain, in order."""
        for each, sums, expert in zip(encoded, moments, experts, strict=True):
            files = sums.result()
            lock = changing(self._registry, self._executor.stop_workers)
            with nullcontext() if self._sequential else lock:
                self._outcome = self._commit(each, files, expert)
            self._learned.append(each.domain.name)
            self._cache.checkpoints(each.domain.name).delete_folder()

    def result(self) -> LearnResult:
        if self._outcome is None:
            head = self._registry.head()
            assert head is not None
            served = self._registry.aliases().get(CHAMPION) == head.number
            self._outcome = head, Verdict(served, "everything was already learned")
        return LearnResult(*self._outcome, self._learned, self._warnings, self._usages)

    def _may_train(self, name: str) -> bool:
        """A guess from before its rows are read, which decides whether workers start early."""
        start, flags = self._call.start, self._flags
        known = start and start.manifest.domain(name) and not (flags.replace or flags.extend)
        return not (known or flags.adapter or self._cache.checkpoints(name).is_folder())

    def _group_size(self, trainings: Sequence[Settings]) -> int:
        return self._executor.side_by_side(trainings[:1] if self._sequential else trainings)

    def _without_known(self, domains: Sequence[CheckedDomain]) -> list[CheckedDomain]:
        """Leave out the domains that the agent has already, and say so."""
        head, left = self._registry.head(), []
        for domain in domains:
            known = head.manifest.domain(domain.name) if head else None
            if head and known and self._needs_no_training(domain, known, head):
                self._skip(domain, known)
            else:
                left.append(domain)
        return left

    def _needs_no_training(self, domain: CheckedDomain, known: Domain, head: Release) -> bool:
        """A domain with damaged files is learned again, if these rows are all that it had."""
        is_all = len(known.trainings) == 1 and not self._flags.extend
        return domain.is_in(known, self._flags) and not (is_all and is_damaged(head, known))

    def _skip(self, domain: CheckedDomain, known: Domain) -> None:
        self._progress.note(f"{domain.name}: already learned, so skipped")
        # A run that was killed after its release leaves its checkpoints behind.
        self._checkpoints(domain).delete_folder()
        if domain.tests_differ_from(known):
            self._warnings.append(
                f"{domain.name} keeps the test rows and scorer that it was learned with. To "
                "score others, run `cfr evaluate NAME=DATA`."
            )
            self._progress.note(f"Warning: {self._warnings[-1]}")

    def _extended(self, domain: CheckedDomain, base: Release | None) -> Domain | None:
        """What `--extend` adds to. Refuses a domain that has changed since the start."""
        now, then = (
            r.manifest.domain(domain.name) if r else None for r in (base, self._call.start)
        )
        if (now and now.trainings) != (then and then.trainings):
            raise InputError(
                f"{domain.name} was changed by another command meanwhile, so nothing was released."
            )
        return now if self._flags.extend else None

    def _checkpoints(self, domain: CheckedDomain) -> Location:
        return self._cache.checkpoints(domain.name) / domain.fingerprint[:16]

    def _plan(self, encoded: EncodedDomain) -> TrainingPlan:
        domain, base = encoded.domain, self._base
        old = self._extended(domain, base)
        previous = base.expert_set() if base and self._sequential else None
        data = TrainingData(
            encoded.train.rows,
            domain.train.has_images,
            start=base.expert(old) if base and old else None,
            domain=domain.name,
            samples=domain.train.samples,
            features=partial(read_features, encoded.train.sample()[0]),
            previous=previous,
        )
        # A checkpoint fits only the very same training, down to the number of workers.
        built_on = data.start, previous and (previous.router.sha256, previous.experts)
        same = repr((domain.settings.backbone, domain.settings.train, built_on))
        folder = self._checkpoints(domain) / hashlib.sha256(same.encode()).hexdigest()[:16]
        return TrainingPlan(domain.settings, data, folder)

    def _commit(
        self, encoded: EncodedDomain, moments: Files, expert: TrainingResult
    ) -> tuple[Release, Verdict]:
        """Build on the newest release, so that what others changed meanwhile is kept."""
        self._registry.create()
        attempts = 1 if self._sequential else _COMMIT_ATTEMPTS
        while True:
            base = self._base if self._sequential else self._registry.head()
            extended = self._extended(encoded.domain, base)
            change = change_for(
                self._registry.artifacts, self._call, base, extended, encoded, moments, expert
            )
            try:
                return commit(self._context, self._registry, change)
            except ChangedMeanwhileError:
                if not (attempts := attempts - 1):
                    raise


def _title(domains: Sequence[CheckedDomain]) -> str:
    return ", ".join(domain.name for domain in domains)
