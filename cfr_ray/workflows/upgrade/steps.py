"""`upgrade`: an agent's domains, learned again into a new agent. The old one is only read."""

import os
from collections.abc import Iterable

from cfr_ray.config.settings import Settings
from cfr_ray.config.values import with_values
from cfr_ray.data.advice import for_domain
from cfr_ray.errors import DataError, InputError, NotFoundError
from cfr_ray.registry.champions import finish_interrupted
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.origin import origin_of, set_origin
from cfr_ray.registry.review import Verdict, standing_verdict
from cfr_ray.registry.store import CHALLENGER, CHAMPION, Registry
from cfr_ray.results import Upgraded
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor
from cfr_ray.runtime.locks import changing, exclusive
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.commit import Change
from cfr_ray.teacher.endpoint import barred
from cfr_ray.workflows.learn.flags import LearnFlags
from cfr_ray.workflows.learn.steps import LearnResult, learn
from cfr_ray.workflows.revise import apply
from cfr_ray.workflows.upgrade.carried_head import CarriedHead
from cfr_ray.workflows.upgrade.plan import DomainPlan, UpgradeRequest
from cfr_ray.workflows.upgrade.result import side_by_side
from cfr_ray.workflows.upgrade.settings import UpgradeSettings


def upgrade(
    source: Registry,
    target: Registry,
    request: UpgradeRequest,
    executor: Executor,
    progress: Progress,
) -> Upgraded:
    """Each domain is a release of its own, so a run that was interrupted goes on from there."""
    if source.agent == target.agent:
        raise InputError(f"--to {target.agent}: that is the agent to upgrade. Name a new one.")
    with exclusive(target.home, f"upgrade-{target.agent}"):
        steps = _UpgradeSteps(source, target, request, executor, progress)
        steps.locate()
        steps.check()
        steps.create_agent()
        for plan in steps.plans:
            if plan.head:
                steps.carry(plan, plan.head)
            else:
                steps.learn(plan)
        return steps.result()


class _UpgradeSteps:
    def __init__(
        self,
        source: Registry,
        target: Registry,
        request: UpgradeRequest,
        executor: Executor,
        progress: Progress,
    ) -> None:
        self._source, self._target, self._request = source, target, request
        self._executor, self._progress = executor, progress
        self._old = old = source.release(request.release)
        _refuse_other_names(old, request)
        if (begun := target.head()) and origin_of(target) != source.agent:
            raise InputError(
                f"--to {target.agent}: that agent exists, and is not an upgrade of {source.agent}. "
                "Name a new one."
            )
        self._settings = UpgradeSettings(
            _with_merged_bars(old), begun, request.settings, executor.has_gpu
        )
        self.plans = [
            DomainPlan(
                old,
                d,
                begun.manifest.domain(d.name) if begun else None,
                self._settings,
            )
            for d in old.manifest.domains
        ]
        self._learned: list[LearnResult] = []
        self._verdict: Verdict | None = None

    def locate(self) -> None:
        """Say which data is gone, before any file is read."""
        for plan in self.plans:
            plan.locate(self._request)
        self._progress.warn(
            self._general_warnings(self._old.manifest.defaults, self._settings.defaults)
        )
        self._announce()

    def check(self) -> None:
        """Find every problem of every domain, before the first is learned."""
        target, problems = self._target, []
        with Cache(target.home, target.agent, self._settings.defaults).scratch() as scratch:
            context = Context(self._executor, scratch, self._progress)
            for plan in self.plans:
                try:
                    plan.check(context, skip_bad_rows=self._request.skip_bad_rows)
                except DataError as error:
                    problems.append(for_domain(str(error), plan.name, self.plans))
        if problems:
            raise DataError("\n".join(problems))
        self._announce()

    def create_agent(self) -> None:
        with changing(self._target):
            self._target.create()
            set_origin(self._target, self._source.agent)
            head = self._target.head()
            if head and head.stages[-1].learned in [plan.name for plan in self.plans]:
                finish_interrupted(self._target, head.manifest.change)

    def learn(self, plan: DomainPlan) -> None:
        if plan.is_begun and not plan.parts:
            self._progress.note(f"{plan.name}: already in {self._target.agent}, so skipped")
        for at, part in enumerate(plan.parts):
            extends = plan.is_begun or at > 0
            # `check` has refused the bad rows that may not be skipped.
            flags = LearnFlags(
                replace=not extends, extend=extends, skip_bad_rows=True, new_answers=extends
            )
            call = self._settings.call(self._target.head(), part.values)
            located = {plan.name: part.files}
            done = learn(self._target, located, call, flags, self._executor, self._progress)
            self._learned.append(done)
            self._verdict = done.verdict

    def carry(self, plan: DomainPlan, head: CarriedHead) -> None:
        values = self._settings.values_for(plan.name, plan.old.trainings[-1].settings)
        with changing(self._target):
            base = self._target.head()
            others = [d for d in base.manifest.domains if d.name != plan.name] if base else []
            change = Change(
                f"carry {plan.name} from {self._source.agent}",
                base,
                *self._settings.call(base, values).on(base),
                domains=(*others, head.store(self._target.artifacts)),
                shared=base.manifest.shared if base else None,
                learned=plan.name,
            )
            self._verdict = apply(self._target, change, self._executor, self._progress)[1]

    def result(self) -> Upgraded:
        newest, champion = self._target.release(CHALLENGER), self._target.find(CHAMPION)
        note = "everything was already upgraded"
        verdict = self._verdict or standing_verdict(newest, champion, note)
        return side_by_side(
            self._source, self._target, self.plans, self._learned, verdict, self._progress.warnings
        )

    def _general_warnings(self, old: Settings, new: Settings) -> Iterable[str]:
        newest = self._source.release(CHALLENGER)
        if newest.number != self._old.number and self._request.release == CHAMPION:
            yield (
                f"Release {newest.number} of {self._source.agent} waits as challenger, and its "
                "changes are not upgraded. Pass --release challenger to include them."
            )
        if new.backbone.model == old.backbone.model:
            return
        if folder := os.environ.get("CFR_BACKBONE_FOLDER"):
            yield (
                f"CFR_BACKBONE_FOLDER is set, so {folder} is loaded as {new.backbone.model}. If "
                "that is a copy of the old backbone, stop and unset it."
            )
        if old.backbone.image_size and not new.backbone.image_size:
            yield (
                f"The new backbone takes images at its own size, and no longer at "
                f"{old.backbone.image_size} pixels. backbone.image_size sets another."
            )

    def _announce(self) -> None:
        self._progress.warn(f"{plan.name}: {note}" for plan in self.plans for note in plan.notes)
        if refusals := [plan.refusal for plan in self.plans if plan.refusal]:
            raise InputError("\n".join(refusals))
        if not any(plan.parts or plan.head or plan.known for plan in self.plans):
            notes = [f"{plan.name}: {note}" for plan in self.plans for note in plan.notes]
            raise DataError("\n".join(["No domain can be learned or carried over.", *notes]))


def _refuse_other_names(release: Release, request: UpgradeRequest) -> None:
    names = [domain.name for domain in release.manifest.domains]
    given = [name for name, _ in request.given]
    for name in (*given, *request.without):
        if name not in names:
            raise NotFoundError(
                f"Release {release.number} has no domain {name!r}. It knows "
                f"{', '.join(names) or 'nothing'}. Name data as NAME=DATA."
            )
        if name in given and name in request.without:
            raise InputError(f"{name} has both data and --without. Give one of them.")
    request.settings.refuse_other_domains(names)


def _with_merged_bars(old: Release) -> Settings:
    """Return the old defaults. The new agent knows no merged name, so it bars what holds one."""
    manifest, teacher = old.manifest, old.manifest.defaults.teacher
    holders = [d.name for d in manifest.domains if d.parts]
    names = [name for name in holders if barred(teacher, name, manifest.merged_into)]
    return with_values(
        manifest.defaults, {"teacher.barred": [*dict.fromkeys([*teacher.barred, *names])]}
    )
