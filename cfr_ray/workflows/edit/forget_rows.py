"""`forget --rows`: find the rows, release the domain without them and, on request, purge them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cfr_ray.config.command_line import cfr_command
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import DomainFiles
from cfr_ray.errors import DataError, InputError
from cfr_ray.registry.comparisons import runs_comparing
from cfr_ray.registry.deleting import end_release, ended_holders, sweep
from cfr_ray.registry.history import live_releases
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.origin import related_agents
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.store import CHALLENGER, CHAMPION, PURGE_REASON, PURGED, Registry
from cfr_ray.results import Purge
from cfr_ray.routing.moments import Features, PackedMoments
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor
from cfr_ray.runtime.locks import changing
from cfr_ray.runtime.progress import Progress
from cfr_ray.serving.jobs.purging import delete_jobs
from cfr_ray.stages.commit import commit
from cfr_ray.stages.encode import Split, encode
from cfr_ray.stages.read import checking
from cfr_ray.workflows.call_settings import with_known_reading
from cfr_ray.workflows.edit.without_rows import WithoutRows
from cfr_ray.workflows.purge.traces import clear_caches, untracked_copies
from cfr_ray.workflows.revise import with_domain

_LISTED = 10


@dataclass(frozen=True)
class ForgottenRows:
    release: Release
    verdict: Verdict
    count: int
    purge: Purge | None = None


def forget_rows(
    registry: Registry,
    name: str,
    files: DomainFiles,
    requested: RequestedSettings,
    executor: Executor,
    progress: Progress,
    *,
    purge: bool,
) -> ForgottenRows:
    """A purge looks at what is left to do, so it can be run again after a crash."""
    requested.refuse_other_domains([name])
    with changing(registry):
        if purge:
            registry.require_manage()
        base = registry.release(CHALLENGER)
        domain = _require_head(base, name)
        settings = _reading(base, domain, requested)
        with Cache(registry.home, registry.agent, settings).scratch() as scratch:
            context = Context(executor, scratch, progress)
            rows = _read(context, settings, name, files)
            if purge:
                return _purge(context, registry, base, domain, rows)
            edit = WithoutRows(base, domain, rows)
            _refuse_unknown(name, rows, [edit])
            new = edit.store(features_of(context, edit))
            change = with_domain(_title(name), base, new, requested)
            return ForgottenRows(*commit(context, registry, change), len(edit.owners))


def _title(name: str) -> str:
    return f"forget rows of {name}"


def _require_head(release: Release, name: str) -> Domain:
    domain = release.require_domain(name)
    if domain.is_trained:
        raise InputError(
            f"In release {release.number}, {name} has trained weights, such as a LoRA, which "
            "cannot forget single rows. Remove them from its data, and run: "
            + cfr_command("learn", f"{name}=DATA", "--replace")
        )
    return domain


def _reading(base: Release, domain: Domain, requested: RequestedSettings) -> Settings:
    """A row's hash is of its whole prompt, so that must be built as when it was learned."""
    past, stored = domain.trainings[0].settings.data, base.manifest.settings
    own = stored.model_copy(update={"data": past.model_copy(update={"holdout": 0.0})})
    settings = requested.for_domain(requested.resolve(own)[0], domain.name)
    return with_known_reading(settings, domain, requested, domain.name, lists=True)


def _read(context: Context, settings: Settings, name: str, files: DomainFiles) -> Rows:
    with checking(context, settings, name, limits=False) as checker:
        rows = checker.rows(files.train, answers=False)
    if checker.problems or not len(rows):
        raise DataError("\n".join(checker.problems.texts()) or f"{files.location}: has no rows.")
    context.progress.warn(checker.warnings)
    return rows


def _refuse_unknown(name: str, rows: Rows, edits: Sequence[WithoutRows]) -> None:
    """The first of `edits` is that of the newest release."""
    unknown = [at for at in range(len(rows)) if not any(edit.entries[at] for edit in edits)]
    if not unknown:
        return
    places = "; ".join(sample.place for sample in rows.take(unknown[:_LISTED]))
    advice = "A row must have the question, images and any answer that it was learned with."
    if not edits[0].is_complete:
        advice += (
            " An earlier version kept no hashes of the rows that it learned. To drop those, remove "
            f"them from the data, and run: {cfr_command('learn', f'{name}=DATA', '--replace')}"
        )
    raise DataError(
        f"{name} never learned, or has already forgotten, {len(unknown):,} of these "
        f"{len(rows):,} rows, so nothing was changed: {places}. {advice}"
    )


def features_of(context: Context, edit: WithoutRows) -> Features:
    """Encode the rows that an edit takes out, as they were when they were learned."""
    settings = edit.base.manifest.settings
    has_prompts = "prompt" in PackedMoments(edit.base.moments(edit.domain).read())
    backbone = has_prompts or settings.router.needs_backbone(images=edit.rows.has_images)
    title = f"{edit.domain.name}: encoding"
    (split,) = encode(context, settings, title, [Split(edit.rows, False, backbone)])
    return split.features()


def _purge(
    context: Context, registry: Registry, base: Release, domain: Domain, rows: Rows
) -> ForgottenRows:
    name, live = domain.name, live_releases(registry)
    names, newest = {name, *domain.parts}, WithoutRows(base, domain, rows)
    edits, holders = {domain.head_moments: newest}, set[int]()
    for release in live:
        for own in (each for each in release.manifest.domains if names & {each.name, *each.parts}):
            edit = edits.setdefault(own.head_moments, WithoutRows(release, own, rows))
            if edit.owners or not edit.is_complete:
                holders.add(release.number)
    _refuse_unknown(name, rows, [*edits.values()])
    champion, moves = registry.find(CHAMPION), list[tuple[WithoutRows, tuple[str, ...]]]()
    is_served = champion is not None and champion.number == base.number
    if champion and not is_served and champion.number in holders:
        moves.append((WithoutRows(champion, _require_head(champion, name), rows), (CHAMPION,)))
    moves.append((newest, (CHALLENGER, CHAMPION) if is_served else (CHALLENGER,)))
    for edit, aliases in [each for each in moves if each[0].owners]:
        change = with_domain(_title(name), edit.base, edit.store(features_of(context, edit)))
        commit(context, registry, replace(change, aliases=aliases))
    ended = sorted(holders - set(registry.aliases().values()))
    left = clear_caches(registry, name, live)
    left += delete_jobs(registry.home, registry.agent, name)
    # Those that had ended are marked too, since a server may still have one in memory.
    for number in (*ended, *ended_holders(registry, name)):
        end_release(registry, number, f"a part of {name}{PURGED}")
    left += sweep(registry, runs_comparing(registry, name))
    left += [
        f"The same rows in agent {agent}, which `upgrade` links to this one."
        for agent in related_agents(registry)
    ]
    report = Purge(ended=ended, not_reached=left + untracked_copies(registry))
    verdict = Verdict(is_served, PURGE_REASON)
    return ForgottenRows(registry.release(CHALLENGER), verdict, len(newest.owners), report)
