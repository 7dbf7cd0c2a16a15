"""What `compare` asks of the encoders beyond the agent's own answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cfr_ray.compare.baselines.base import AnswerFunction, Baseline, HeldOut, Prompts, route_to
from cfr_ray.compare.experiment_data import ExperimentData, ScoredRows
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Weights
from cfr_ray.evaluation.record import StoredAnswer
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.routing.router import Router
from cfr_ray.runtime import cache
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.stages.answer import AnsweredRows, answer_lacking
from cfr_ray.stages.encoded_rows import EncodedRows
from cfr_ray.stages.feed import feed
from cfr_ray.stages.reduce import chunks

Replies = dict[tuple[int, int], str]
_ROWS_PER_UNIT = 256


def answer(
    data: ExperimentData, baseline: Baseline, expert_set: ExpertSet, scored: Sequence[ScoredRows]
) -> None:
    """Give these rows the answers that they lack, by the engine or by the baseline's own model."""
    if baseline.answer:
        _by_own_model(data, baseline, baseline.answer, scored)
    else:
        answer_lacking(data.context, data.settings, expert_set, [each.answers for each in scored])
    for each in scored:
        each.answers.lacking.clear()


def _by_own_model(
    data: ExperimentData, baseline: Baseline, function: AnswerFunction, scored: Sequence[ScoredRows]
) -> None:
    work = []
    for number, each in enumerate(scored):
        by_expert: dict[tuple[str, str], list[int]] = defaultdict(list)
        for row, routes in sorted(each.answers.lacking.items()):
            for key, route in routes.items():
                by_expert[key, str(route.expert)].append(row)
        for (key, name), rows in by_expert.items():
            encoded, expert = data.encoded_to_answer(each, baseline.form), baseline.experts[name]
            work += [
                _OwnAnswers(function, expert, key, number, part, encoded.take(part))
                for part in chunks(rows, _ROWS_PER_UNIT)
            ]
    if total := sum(len(unit.rows) for unit in work):
        with data.context.progress.stage("Answering test rows", total) as advance:
            for number, answers in data.context.executor.stream(data.settings, work):
                scored[number].answers.receive(answers)
                advance(len(answers))


@dataclass(frozen=True)
class _OwnAnswers:
    function: AnswerFunction
    expert: Weights
    answerer: str
    test: int
    positions: Sequence[int]
    rows: EncodedRows

    def run(self, model: LoadedModel) -> tuple[int, AnsweredRows]:
        texts = self.function(model, self.expert, [*map(self.rows.read, range(len(self.rows)))])
        # No length is kept, since a comparison has one `generate.max_tokens`.
        stored = (StoredAnswer(text.strip(), 0, False) for text in texts)
        pairs = zip(self.positions, stored, strict=True)
        return self.test, [(row, self.answerer, each) for row, each in pairs]


def ask(
    data: ExperimentData,
    held_out: HeldOut,
    prompts: Prompts,
    max_tokens: int,
    experts: Mapping[int, Weights],
    folder: Location,
) -> Replies:
    """As `Experiment.ask`. Each shard's replies are kept in the folder."""
    named = {str(stage): expert for stage, expert in experts.items()}
    expert_set = ExpertSet(0, Router((), data.settings.router, {}), named, max_tokens)
    rows, replies, work, files = data.rows_of(held_out), Replies(), [], []
    for number, shard in enumerate(rows.shards()):
        if (file := folder / str(number)).is_file():
            replies |= cache.load(file)
        else:
            work.append((shard, _Ask(expert_set, prompts, shard.positions.tolist())))
            files.append(file)
    if work:
        title, total = f"{held_out.domain}: prompting the router", sum(len(s) for s, _ in work)
        with data.context.progress.stage(title, total) as advance:
            for unit, found in feed(data.context, data.settings, work, local=rows.local):
                cache.keep(files[unit], found)
                replies |= found
                advance(len(work[unit][0]))
    return replies


@dataclass(frozen=True)
class _Ask:
    expert_set: ExpertSet
    prompts: Prompts
    positions: list[int]

    def __call__(self, model: LoadedModel, samples: list[Sample]) -> Replies:
        routes = {int(name): route_to(name) for name in self.expert_set.experts}
        prompts = {  # A row's prompts are adjacent, so they share its pass through the tower.
            (stage, row): prompt
            for row, sample in zip(self.positions, samples, strict=True)
            for stage, prompt in self.prompts(sample).items()
        }
        chosen = [routes.get(stage, route_to(None)) for stage, _ in prompts]
        done = model.engine.answer([*prompts.values()], self.expert_set, chosen, skip_errors=True)
        texts = (request.generation.text if request.generation else "" for request in done)
        return dict(zip(prompts, texts, strict=True))
