"""The stages as `compare` offers them to its baselines. Each result is kept, and made only once."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from cfr_ray.compare.baselines.base import (
    Build,
    Experiment,
    HeldOut,
    Loaded,
    Part,
    Prompts,
    ReleasedExpert,
    TrainedExpert,
    Training,
    size_of,
)
from cfr_ray.compare.baselines.table import suite_for
from cfr_ray.compare.experiment_answers import ask
from cfr_ray.compare.experiment_data import ExperimentData
from cfr_ray.config.settings import Settings
from cfr_ray.config.values import with_values
from cfr_ray.data.encoded import RowReader
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.weights import Files, Weights
from cfr_ray.heads.readout import Readout
from cfr_ray.methods.base import TrainingData
from cfr_ray.registry.artifacts import checksum
from cfr_ray.registry.manifest import Domain
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import TrainingPlan
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.stages.encoded_rows import EncodedRows, JoinedRows
from cfr_ray.stages.train import train_experts
from cfr_ray.training.result import TrainingResult, is_finished, load_result
from cfr_ray.training.schedule import Schedule
from cfr_ray.training.trainable import TrainableModel
from cfr_ray.workflows.learn.choice import begin_head, choose
from cfr_ray.workflows.learn.flags import LearnFlags
from cfr_ray.workflows.learn.plan import ExpertPlan, plan_expert

if TYPE_CHECKING:
    import torch


def own_folder(data: ExperimentData, method: str) -> Location:
    """For what no other method needs."""
    return data.folder / "methods" / method


@dataclass
class CachedExperiment(Experiment):
    data: ExperimentData
    replay_rows: int
    method: str
    rate: float

    def __post_init__(self) -> None:
        self.settings, self.names = self.data.settings, list(self.data.domains)
        self._own_folder = own_folder(self.data, self.method) / repr(self.rate)
        self._shared_folder = self.data.folder / "shared" / repr(self.rate)

    def descriptions(self) -> list[str]:
        return self.data.descriptions

    def training_rows(self, domain: str) -> Rows:
        return self.data.training_rows(domain)

    def moments(self, domain: str) -> Files:
        return self.data.moments(domain)

    def own_expert(self, domain: str) -> TrainedExpert:
        release, known = self.data.release, self._known(domain)
        # A refitted LoRA has seen the validation rows, which no other method may.
        if release and known and known.is_trained and not self.data.domains[domain].refits:
            weights = release.expert(known)
            return TrainedExpert(weights, known.trainings[0].seconds, size_of(weights.read()))
        return self.train(Training(domain, [domain], shared=True))

    def released_expert(self, domain: str) -> ReleasedExpert:
        plan = plan_expert(self.data.domains[domain], None, LearnFlags())
        plan = replace(plan, trains=plan.trains or plan.may_train)  # Other methods need its LoRA.
        lora = self.own_expert(domain) if plan.trains else None
        if self.data.release and (known := self._known(domain)):
            readout = self.data.release.readout(known)
            size = size_of(self.data.release.head_files(known))
        else:
            file = self._shared_folder / f"{domain}.readout"
            readout, size = cache.once(file, partial(self._head_or_lora, plan))
        return ReleasedExpert(lora, readout, size + (size_of(readout.dump()) if readout else 0))

    def train(self, training: Training) -> TrainedExpert:
        folder = self._folder(training.title, shared=training.shared)
        if not is_finished(folder):
            title = training.title if training.shared else f"{self.method}, {training.title}"
            plans = [self._plan(training, folder)]
            next(train_experts(self.data.context, f"{title}, at {self.rate:g}", plans))
        return _trained(folder, training.start)

    def compute(
        self,
        title: str,
        function: Callable[[Loaded, RowReader], Files],
        rows: Part,
        after: TrainedExpert,
    ) -> TrainedExpert:
        folder, context = self._folder(title, shared=False), self.data.context
        if not is_finished(folder):
            work = _Compute(function, self.data.encoded(rows), folder)
            with context.progress.stage(f"{self.method}, {title}, at {self.rate:g}"):
                list(context.executor.stream(self.settings, [work]))
        return _trained(folder, after)

    def ask(
        self,
        rows: HeldOut,
        prompts: Prompts,
        max_tokens: int,
        experts: Mapping[int, Weights] = {},
    ) -> dict[tuple[int, int], str]:
        folder = self._folder(f"{rows.name} replies", shared=False)
        return ask(self.data, rows, prompts, max_tokens, experts, folder)

    def _known(self, domain: str) -> Domain | None:
        """The released domain, if it was learned at this rate too."""
        return self.data.known(domain) if self.rate == self.settings.train.learning_rate else None

    def _folder(self, title: str, *, shared: bool) -> Location:
        return (self._shared_folder if shared else self._own_folder) / title.replace(" ", ".")

    def _head_or_lora(self, plan: ExpertPlan) -> tuple[Readout, int]:
        """As `learn` decides it, and the bytes of the head's moments."""
        context, name = self.data.context, plan.domain.name
        split, folder = self.data.training_split(name), self._folder(name, shared=True)
        pending = begin_head(context.executor, plan, split)
        head = pending.result() if pending else None
        choice = choose(context, plan, split, head, folder if plan.trains else None)
        return choice.readout, size_of(head.moments if head else {})

    def _plan(self, training: Training, folder: Location) -> TrainingPlan:
        data, first = self.data, training.domains[0]
        parts = training.rows or [Part(name) for name in training.domains]
        own, old = (JoinedRows(tuple(map(data.encoded, p))) for p in (parts, training.replayed))
        settings = self._settings_of(training, len(own))
        held = [
            data.training_split(name).rows.take(np.flatnonzero(mask).tolist())
            for name in training.domains
            if settings.train.validation and (mask := data.domains[name].validation).any()
        ]
        given = TrainingData(
            JoinedRows(own.parts + old.parts),
            any(data.domains[part.domain].train.has_images for part in parts),
            training.start.weights if training.start else None,
            validation=JoinedRows(tuple(held)) if held else None,
            anchors=len(old),
        )
        if parts == [Part(first)]:
            given = replace(
                given,
                domain=first,
                samples=data.training_rows(first).samples,
                features=data.training_split(first).sample().features,
                previous=training.previous,
            )
        if training.build:
            return _OwnModelPlan(settings, given, folder, training.build)
        return TrainingPlan(settings, given, folder)

    def _settings_of(self, training: Training, rows: int) -> Settings:
        domains = [self.data.domains[name] for name in training.domains]
        settings = domains[0].settings if len(domains) == 1 else self.settings
        steps = sum(Schedule(int((~d.validation).sum()), d.settings.train).steps for d in domains)
        factor = self.rate / self.settings.train.learning_rate
        changes = {key: attrgetter(key)(settings) * factor for key in suite_for(settings).rates}
        changes["train.epochs"] = math.ceil(steps / math.ceil(rows / settings.train.batch_size))
        changes["train.max_steps"] = steps
        if training.build:  # It may read a weight outside its layer, where ZeRO-3 leaves it empty.
            changes["train.zero_stage"] = min(settings.train.zero_stage, 2)
        return with_values(settings, changes | dict(training.changes))


@dataclass(frozen=True)
class _OwnModelPlan(TrainingPlan):
    """A training whose model a baseline builds, in place of the agent's method."""

    build: Build

    def trainable(self, model: LoadedModel, dtype: "torch.dtype") -> TrainableModel:
        return self.build(model.method, self.settings, self.data, model.device, dtype)


@dataclass(frozen=True)
class _Compute:
    function: Callable[[Loaded, RowReader], Files]
    rows: EncodedRows
    folder: Location

    def run(self, model: LoadedModel) -> bool:
        began = time.monotonic()
        files = self.function(model, self.rows)
        TrainingResult({"expert": files}, seconds=time.monotonic() - began).save(self.folder)
        return True


def _trained(folder: Location, start: TrainedExpert | None) -> TrainedExpert:
    with cache.reachable():
        result = load_result(folder)
    parts = {k: Weights(checksum(f), partial(_read, folder, k)) for k, f in result.weights.items()}
    seconds = result.seconds + (start.seconds if start else 0)
    weights = replace(parts["expert"], shared=parts.get("shared"))
    return TrainedExpert(weights, seconds, size_of(result.weights["expert"]))


def _read(folder: Location, part: str) -> Files:
    return load_result(folder).weights[part]
