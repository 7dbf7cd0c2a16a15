"""The old agent's figures beside the new one's."""

from collections.abc import Sequence

from cfr_ray.config.command_line import cfr_command
from cfr_ray.registry.manifest import Domain
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.scoring import scorer_of
from cfr_ray.registry.store import CHALLENGER, Registry
from cfr_ray.registry.summaries import evaluation_of, status_of
from cfr_ray.results import Upgraded, UpgradedDomain, Via
from cfr_ray.workflows.learn.steps import LearnResult
from cfr_ray.workflows.upgrade.plan import DomainPlan


def side_by_side(
    source: Registry,
    target: Registry,
    plans: Sequence[DomainPlan],
    learned: Sequence[LearnResult],
    verdict: Verdict,
    warnings: Sequence[str],
) -> Upgraded:
    new = target.release(CHALLENGER)
    domains = [_compared(plan, new.manifest.domain(plan.name), target.agent) for plan in plans]
    usages = {name: usage for done in learned for name, usage in done.usages.items()}
    return Upgraded(
        **dict(status_of(target.agent, new, target.aliases())),
        promoted=verdict.promoted,
        failed_review=verdict.failed,
        reason=verdict.reason,
        evaluation=evaluation_of(new),
        learned=list(dict.fromkeys(name for done in learned for name in done.learned)),
        warnings=list(warnings),
        read_as={name: usage.read_as for name, usage in usages.items()},
        ignored={name: usage.ignored for name, usage in usages.items()},
        old=status_of(source.agent, plans[0].source, source.aliases()),
        upgraded=domains,
        left_out=[domain.name for domain in domains if domain.outcome == "left_out"],
    )


def _compared(plan: DomainPlan, new: Domain | None, new_agent: str) -> UpgradedDomain:
    old, notes = plan.old, list(plan.notes)
    same_test = new is not None and bool(old.tests) and _tested_on(old) == _tested_on(new)
    if new and old.tests and not same_test:
        command = cfr_command("evaluate", f"{old.name}=DATA", agent=new_agent)
        notes.append(
            "Its test rows or its scorer have changed, so the two figures do not compare."
            if new.tests
            else f"It has no test rows now. To score others, run: {command}"
        )
    return UpgradedDomain(
        name=old.name,
        outcome=("carried" if new.trainings[0].carried else "learned") if new else "left_out",
        old_accuracy=old.score.accuracy if old.score else None,
        new_accuracy=new.score.accuracy if new and new.score else None,
        old_via=_via(old),
        new_via=_via(new) if new else None,
        same_test=same_test,
        notes=notes,
    )


def _tested_on(domain: Domain) -> object:
    return domain.tests and ({test.checksum for test in domain.tests}, scorer_of(domain))


def _via(domain: Domain) -> Via:
    return "head" if domain.by_head else "lora"
