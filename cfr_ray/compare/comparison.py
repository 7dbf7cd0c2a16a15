"""`compare`: from data to the papers' tables. No release is made, and no alias moves."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import partial

from cfr_ray.compare.baselines.prompted import MAX_EXPERTS
from cfr_ray.compare.baselines.table import chosen_methods, suite_for
from cfr_ray.compare.experiment import own_folder
from cfr_ray.compare.experiment_data import ExperimentData
from cfr_ray.compare.method_runner import MethodRunner
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.config.values import with_values
from cfr_ray.data.sources import DomainFiles
from cfr_ray.errors import InputError
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.inference.expert_set import token_limit
from cfr_ray.registry.comparisons import comparisons, log_comparison
from cfr_ray.registry.scoring import scorer_of
from cfr_ray.registry.store import Registry
from cfr_ray.results import Comparison, MethodResult
from cfr_ray.routing.router import require_view
from cfr_ray.runtime import cache
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor
from cfr_ray.runtime.locks import changing, exclusive
from cfr_ray.runtime.progress import Progress
from cfr_ray.workflows.call_settings import CallSettings
from cfr_ray.workflows.learn.checks import CheckedDomain, check_domains
from cfr_ray.workflows.learn.flags import LearnFlags
from cfr_ray.workflows.learn.release import run_data_of


def compare(
    registry: Registry,
    located: Mapping[str, DomainFiles],
    requested: RequestedSettings,
    flags: LearnFlags,
    replay_rows: int,
    executor: Executor,
    progress: Progress,
    *,
    methods: str | Sequence[str] | None = None,
    learning_rates: str | Sequence[float] | None = None,
) -> Comparison:
    if not 2 <= len(located) <= MAX_EXPERTS or replay_rows < 1:
        raise InputError(f"compare takes 2 to {MAX_EXPERTS} domains, and 1 replay row or more.")
    call = CallSettings.of(registry.head(), requested, executor.has_gpu)
    settings, suite = call.common, suite_for(call.common)
    names, grid = chosen_methods(methods, settings), _grid(learning_rates, settings)
    executor.check_room(settings)
    store = Cache(registry.home, registry.agent, settings)
    with store.scratch() as scratch:
        context = Context(executor, scratch, progress)
        domains = _checked(context, located, call, flags)
        settings = _with_room_for_answers(settings, domains)
        descriptions, scorers = _as_learned(domains, call)
        rows = [(d.name, d.digest, d.test.checksum) for d in domains], len(grid) > 1
        recipe = settings.models, settings.of_domain.recipe, settings.router, settings.own_routers
        trained = _key(rows, recipe, descriptions, settings.generate.max_tokens, replay_rows)
        key, folder = _key(trained, grid, scorers), store.comparison(trained)

        with exclusive(registry.home, f"compare-{registry.agent}"):
            earlier = list(comparisons(registry, key))
            results = {each.method: each for old in earlier for each in old.methods}
            data = ExperimentData(
                context,
                settings,
                domains,
                descriptions,
                call.start,
                folder,
                validates=len(grid) > 1,
            )
            runner = MethodRunner(data, suite.entries, grid, replay_rows, scorers)
            for name in names:
                results[name] = results.get(name) or _measured(runner, name, key)
            comparison = Comparison(domains=list(located), methods=[results[n] for n in names])
            if comparison not in earlier:
                read = [each for domain in domains for each in run_data_of(domain)]
                with changing(registry):
                    log_comparison(registry, key, comparison, settings, read, context.began)
            # Whoever picks methods may come back for others, which need the same experts.
            if methods is None or results.keys() >= set(suite.fitting(settings)):
                folder.delete_folder()
    return comparison


def _measured(runner: MethodRunner, method: str, key: str) -> MethodResult:
    """Kept at once, so that an interruption loses no finished method."""
    file = runner.data.folder / "results" / key / method
    result = cache.once(file, partial(runner.measure, method))
    own_folder(runner.data, method).delete_folder()
    runner.data.context.progress.note(f"{method}: MFN {result.metrics['MFN'].value:.1f}")
    return result


def _grid(asked: str | Sequence[float] | None, settings: Settings) -> list[float]:
    if asked is None:
        return sorted(set(suite_for(settings).grid(settings)))
    try:
        rates = {float(each) for each in (asked.split(",") if isinstance(asked, str) else asked)}
    except (TypeError, ValueError):
        rates = set()
    if not rates or not all(0 < rate < math.inf for rate in rates):
        raise InputError(
            f"--learning-rates: give numbers above 0, such as 1e-4,3e-4, not {asked!r:.80}."
        )
    return sorted(rates)


def _checked(
    context: Context, located: Mapping[str, DomainFiles], call: CallSettings, flags: LearnFlags
) -> list[CheckedDomain]:
    domains = check_domains(context, located, call, flags)
    if untested := [domain.name for domain in domains if not len(domain.test)]:
        raise InputError(f"{', '.join(untested)}: no test rows. Add some, or set data.holdout.")
    for domain in domains:
        require_view(call.common.router, domain.name, domain.views)
    return domains


def _with_room_for_answers(settings: Settings, domains: Sequence[CheckedDomain]) -> Settings:
    """Give every method the same `generate.max_tokens`. No answer has more tokens than bytes."""
    longest = max(len(row.answers[0].encode()) for each in domains for row in each.train) + 1
    limit = settings.generate.max_tokens or max(token_limit(1), longest)
    return with_values(settings, {"generate.max_tokens": limit})


def _as_learned(
    domains: Sequence[CheckedDomain], call: CallSettings
) -> tuple[dict[str, str | None], dict[str, Scorer]]:
    """Each domain's description and scorer: this call's, else those that it was learned with."""
    descriptions, scorers = {}, {}
    for domain in domains:
        data = domain.settings.data
        known = call.start.manifest.domain(domain.name) if call.start else None
        descriptions[domain.name] = data.description or (known.description if known else None)
        own = Scorer.of(data)
        scorers[domain.name] = scorer_of(known, call.requested) if known and known.tests else own
        if scorers[domain.name].asks_judge:
            raise InputError(
                f"compare asks no teacher, so the judge cannot score {domain.name}. Pass "
                f"--set domains.{domain.name}.data.scorer=exact, or another scorer."
            )
    return descriptions, scorers


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
