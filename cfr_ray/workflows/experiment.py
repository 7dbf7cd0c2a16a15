"""The stages as `compare` offers them to its baselines. Each result is kept, and made only once."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from cfr_ray.baselines.base import Experiment, Prompts, TrainedExpert, size_of
from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import InputError
from cfr_ray.evaluation.record import Record
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.methods.base import TrainingData
from cfr_ray.registry.artifacts import checksum
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.scoring import read_record
from cfr_ray.routing.moments import Features
from cfr_ray.routing.router import Route, Router
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context, TrainingPlan
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.stages.answer import TestSet
from cfr_ray.stages.encode import Split, encode
from cfr_ray.stages.encoded_rows import JoinedRows
from cfr_ray.stages.encoded_split import EncodedSplit
from cfr_ray.stages.feed import feed
from cfr_ray.stages.reduce import reduce_moments
from cfr_ray.stages.train import train_experts
from cfr_ray.training.result import is_finished, load_result, read_expert
from cfr_ray.training.schedule import Schedule
from cfr_ray.workflows.preflight import CheckedDomain


@dataclass
class CachedExperiment(Experiment):
    context: Context
    settings: Settings
    domains: Mapping[str, CheckedDomain]
    descriptions: list[str]
    replay_rows: int
    release: Release | None
    """A domain that it learned from the same rows and settings is taken from it."""
    folder: Location

    def __post_init__(self) -> None:
        self.names = list(self.domains)
        self._own: dict[str, TrainedExpert] = {}
        self.tests = {name: self._test_set(name) for name in self.names}

    def training_rows(self, domain: str) -> Rows:
        return self.domains[domain].train

    def test_features(self, domain: str) -> Features:
        return self.tests[domain].record.features

    def moments(self, domain: str) -> Files:
        if self.release and (known := self._known(domain)):
            return self.release.moments(known).read()

        def reduce() -> Files:
            return reduce_moments(
                self.context.executor,
                self._encoded[domain][0],
                self.training_rows(domain).subjects,
                embedded=self.settings.router.embedded_views,
                labels=self.domains[domain].answers.labels,
            ).result()

        return cache.once(self.folder / f"{domain}.moments", reduce)

    def own_expert(self, domain: str) -> TrainedExpert:
        if domain not in self._own:
            if self.release and (known := self._known(domain)):
                weights, seconds = self.release.expert(known), known.trainings[0].seconds
                self._own[domain] = TrainedExpert(weights, seconds, size_of(weights.read()))
            else:
                self._own[domain] = self.train(domain, [domain])
        return self._own[domain]

    def train(
        self,
        title: str,
        domains: Sequence[str],
        replayed: Mapping[str, np.ndarray] = {},
        start: TrainedExpert | None = None,
    ) -> TrainedExpert:
        folder = self.folder / title.replace(" ", ".")
        if is_finished(folder):
            result = load_result(folder)
        else:
            plan = self._plan([self.domains[name] for name in domains], replayed, start, folder)
            (result,) = train_experts(self.context, title, [plan])
        files, earlier = result.weights["expert"], start.seconds if start else 0
        weights = Weights(checksum(files), partial(read_expert, folder))
        return TrainedExpert(weights, result.seconds + earlier, size_of(files))

    def ask_backbone(
        self, title: str, prompts: Mapping[str, Prompts], max_tokens: int
    ) -> dict[str, dict[tuple[int, int], str]]:
        replies: dict[str, dict[tuple[int, int], str]] = {name: {} for name in prompts}
        no_experts = ExpertSet(0, Router((), self.settings.router, {}), {}, max_tokens)
        work, targets = [], []
        for name, own in prompts.items():
            for number, shard in enumerate(self.domains[name].test.shards()):
                if (
                    file := self.folder / f"{name} {title}".replace(" ", ".") / str(number)
                ).is_file():
                    replies[name] |= cache.load(file)
                else:
                    work.append((shard, _AskBackbone(no_experts, own, shard.positions.tolist())))
                    targets.append((name, file))
        local = any(self.domains[name].test.local for name in prompts)
        with self.context.progress.stage(title, sum(len(shard) for shard, _ in work)) as advance:
            for unit, found in feed(self.context, self.settings, work, local=local):
                name, file = targets[unit]
                cache.keep(file, found)
                replies[name] |= found
                advance(len(work[unit][0]))
        return replies

    def _plan(
        self,
        domains: Sequence[CheckedDomain],
        replayed: Mapping[str, np.ndarray],
        start: TrainedExpert | None,
        folder: Location,
    ) -> TrainingPlan:
        own = [(self._encoded[domain.name][0].rows, domain.validation) for domain in domains]
        parts = [rows.take(np.flatnonzero(~held).tolist()) for rows, held in own]
        validation = JoinedRows(
            tuple(rows.take(np.flatnonzero(held).tolist()) for rows, held in own)
        )
        parts += [self._encoded[name][0].rows.take(at.tolist()) for name, at in replayed.items()]
        rows = JoinedRows(tuple(parts))
        settings = domains[0].settings if len(domains) == 1 else self.settings
        steps = sum(Schedule(int((~d.validation).sum()), d.settings.train).steps for d in domains)
        epochs = math.ceil(steps / math.ceil(len(rows) / settings.train.batch_size))
        train = settings.train.model_copy(update={"epochs": epochs, "max_steps": steps})
        has_images = any(domain.train.has_images for domain in domains)
        data = TrainingData(
            rows, has_images, start.weights if start else None, validation=validation or None
        )
        return TrainingPlan(settings.model_copy(update={"train": train}), data, folder)

    def _test_set(self, name: str) -> TestSet:
        known, rows = self._known(name), self.domains[name].test
        same = [test for test in known.tests if test.checksum == rows.checksum] if known else []
        if self.release and same:
            record = read_record(self.release, name, same[0])
        else:
            record = cache.once(
                self.folder / f"{name}.record",
                lambda: Record.of(self._encoded[name][1].features(), rows),
            )
        return TestSet(record, lambda: self._encoded[name][1].rows, self.folder / f"{name}.replies")

    def _known(self, name: str) -> Domain | None:
        known = self.release.manifest.domain(name) if self.release else None
        prints = [training.fingerprint for training in known.trainings] if known else []
        return known if prints == [self.domains[name].fingerprint] else None

    @cached_property
    def _encoded(self) -> dict[str, list[EncodedSplit]]:
        """Each domain's training and test rows, encoded once for every baseline."""
        splits = [
            p for d in self.domains.values() for p in (Split(d.train, True), Split(d.test, False))
        ]
        encoded = encode(self.context, self.settings, "Encoding", splits, verify=True)
        return {name: encoded[2 * i : 2 * i + 2] for i, name in enumerate(self.names)}


@dataclass(frozen=True)
class _AskBackbone:
    no_experts: ExpertSet
    prompts: Prompts
    positions: list[int]

    def __call__(self, model: LoadedModel, samples: list[Sample]) -> dict[tuple[int, int], str]:
        requests = {  # A row's prompts are adjacent, so they share its pass through the tower.
            (stage, row): Request(prompt, self.no_experts, route=Route({}, {}, 0.0))
            for row, sample in zip(self.positions, samples, strict=True)
            for stage, prompt in self.prompts(sample).items()
        }
        with suppress(InputError):
            model.engine.run(list(requests.values()))
        return {key: r.generation.text if r.generation else "" for key, r in requests.items()}
