"""`merge`: one expert in place of several, through the usual review."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from cfr_ray.config.command_line import cfr_command
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.data.sources import DomainFiles, check_name
from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import InputError, NotFoundError
from cfr_ray.evaluation.record import Score
from cfr_ray.registry.champions import finish_interrupted
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.run_data import RunData
from cfr_ray.registry.store import CHALLENGER, Registry
from cfr_ray.results import MergedPart, MergeSuggestions, Merging, SuggestedPair
from cfr_ray.routing.merging import centres_of, distance
from cfr_ray.routing.moments import PackedMoments
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.runtime.locks import changing
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.commit import Change, commit
from cfr_ray.training.result import TrainingResult
from cfr_ray.workflows.merge.distilling import Distilling
from cfr_ray.workflows.merge.merged_domain import MergedDomain
from cfr_ray.workflows.revise import FINISHED

_SUGGESTED = 50


@dataclass(frozen=True)
class MergeRequest:
    names: Sequence[str]
    into: str
    data: Mapping[str, DomainFiles]
    settings: RequestedSettings
    skip_bad_rows: bool


def merge(
    registry: Registry, request: MergeRequest, executor: Executor, progress: Progress
) -> tuple[Release, Verdict, Merging, list[str]]:
    """The last are the warnings."""
    requested, name = request.settings, check_name(request.into, "domain")
    requested.refuse_other_domains([name])
    with changing(registry):
        if finished := _finish_interrupted(registry, request):
            return finished
        base = registry.release(CHALLENGER)
        members = _members(base, request)
        settings, defaults = requested.resolve(base.manifest.defaults)
        settings, cache = (
            requested.for_domain(settings, name),
            Cache(registry.home, registry.agent, settings),
        )
        merged = MergedDomain(base, members, name, requested.scoring(name))
        progress.warn(merged.check())
        with cache.scratch() as scratch:
            context = Context(executor, scratch, progress)
            distilling = Distilling(context, settings, base, [member.name for member in members])
            if merged.by_head and request.data:
                progress.warn(["DATA is not read: heads are merged exactly, from their moments."])
            else:
                distilling.read(request.data, skip_bad_rows=request.skip_bad_rows)
            training = _merged_weights(context, settings, merged) if merged.is_trained else None
            if training and distilling.rows:
                start, folder = training.weights["expert"], cache.checkpoints(name)
                training, left_out = distilling.train(name, start, folder)
                if left_out:
                    progress.warn([f"{left_out:,} rows of DATA had no room for an answer."])
            change = _change(merged, settings, defaults, training)
            read = [
                RunData.of(name, "train", request.data[given].location, rows)
                for given, rows in distilling.rows.items()
            ]
            release, verdict = commit(context, registry, replace(change, data=read))
        cache.checkpoints(name).delete_folder()
    return release, verdict, _merging(merged, release, bool(distilling.rows)), progress.warnings


def _finish_interrupted(
    registry: Registry, request: MergeRequest
) -> tuple[Release, Verdict, Merging, list[str]] | None:
    """Promote this same merge, if a kill left it as the challenger after it had passed."""
    head = registry.release(CHALLENGER)
    domain = head.manifest.domain(request.into)
    if not (domain and head.manifest.parent and domain.parts.keys() >= set(request.names)):
        return None
    try:
        base = registry.release(head.manifest.parent)
    except NotFoundError:
        return None
    members = [each for each in base.manifest.domains if each.name in request.names]
    if not finish_interrupted(registry, _title([each.name for each in members], request.into)):
        return None
    merged = MergedDomain(base, members, request.into, {})
    return head, FINISHED, _merging(merged, head, bool(request.data) and not merged.by_head), []


def _title(names: Sequence[str], into: str) -> str:
    return f"merge {', '.join(names)} into {into}"


def suggest(release: Release) -> MergeSuggestions:
    """The closest pairs."""
    domains = release.manifest.domains
    centres = {d.name: centres_of(PackedMoments(release.moments(d).read())) for d in domains}
    pairs = sorted(
        ((distance(centres[a.name], centres[b.name]), [a, b]) for a, b in combinations(domains, 2)),
        key=lambda pair: pair[0],
    )
    return MergeSuggestions(
        release=release.number,
        pairs=[
            SuggestedPair(
                domains=[each.name for each in pair],
                distance=apart,
                obstacle=MergedDomain(release, pair, "", {}).obstacle(),
            )
            for apart, pair in pairs[:_SUGGESTED]
        ],
    )


def _members(base: Release, request: MergeRequest) -> list[Domain]:
    """In learning order, so that the order in which they are named changes nothing."""
    names, into = set(request.names), request.into
    for name in names:
        base.require_domain(name)
    if len(names) < max(2, len(request.names)):
        example = cfr_command("merge", "A", "B", "--into", "NAME")
        raise InputError(f"Name two or more different domains, as in: {example}")
    owner = base.manifest.merged_into.get(into, into)
    if base.manifest.domain(owner) and owner not in names:
        raise InputError(
            f"--into {into}: that name is taken. Merge {owner} too, or choose another."
        )
    return [domain for domain in base.manifest.domains if domain.name in names]


@dataclass(frozen=True)
class _MergeWeights:
    experts: Mapping[str, Weights]

    def run(self, model: LoadedModel) -> Files:
        return model.method.merge({name: each.read() for name, each in self.experts.items()})


def _merged_weights(context: Context, settings: Settings, merged: MergedDomain) -> TrainingResult:
    experts = {member.name: merged.base.expert(member) for member in merged.members}
    with context.progress.stage(f"{merged.name}: merging the weights"):
        (files,) = context.executor.stream(settings, [_MergeWeights(experts)])
    return TrainingResult({"expert": files})


def _change(
    merged: MergedDomain, settings: Settings, defaults: Settings, training: TrainingResult | None
) -> Change:
    base, names = merged.base, [member.name for member in merged.members]
    weights = training.weights if training else {}
    domains = [
        merged.store(weights.get("expert")) if domain.name == names[-1] else domain
        for domain in base.manifest.domains
        if domain.name not in names[:-1]
    ]

    def with_own_router(each: Settings) -> Settings:
        """The lowest of their reject rates, and the most careful of their other settings."""
        routers = [each.router_for(name) for name in names]
        own = {
            f"{merged.name}.router.{key}": pick(getattr(router, key) for router in routers)
            for key, pick in (("reject_rate", min), ("min_confidence", max), ("by_name", max))
            if any(f"{name}.router.{key}" in each.domains for name in names)
        }
        return each.model_copy(update={"domains": each.domains | own})

    shared = weights.get("shared")
    return Change(
        _title(names, merged.name),
        base,
        with_own_router(settings),
        with_own_router(defaults),
        tuple(domains),
        base.artifacts.write(shared) if shared else base.manifest.shared,
        learned=merged.name,
        training=training,
        earlier=merged.stages(),
    )


def _merging(merged: MergedDomain, release: Release, distilled: bool) -> Merging:
    def stored_bytes(domain: Domain) -> int:
        digests = filter(None, {domain.expert, domain.readout})
        files = (release.artifacts.read(each, f"the expert {domain.name}") for each in digests)
        return sum(len(data) for each in files for data in each.values())

    domain = release.require_domain(merged.name)
    scores = ((m.name, m.score, domain.parts[m.name].score) for m in merged.members)
    return Merging(
        into=merged.name,
        distilled=distilled,
        parts=[
            MergedPart(name=name, before=_accuracy(old), after=_accuracy(new))
            for name, old, new in scores
        ],
        bytes_before=sum(map(stored_bytes, merged.members)),
        bytes_after=stored_bytes(domain),
    )


def _accuracy(score: Score | None) -> float | None:
    return score.accuracy if score else None
