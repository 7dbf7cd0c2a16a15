"""Rows to distil from: old experts answer some prompts, and give their probabilities."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.data.problems import RowWarning
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.errors import DataError
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.routing.router import Route
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.stages.encoded_rows import EncodedRows, write_shard
from cfr_ray.stages.feed import feed

Vary = Callable[[list[Sample]], list[Sample]]
"""From a shard's samples to the prompts to use in their place."""


def taught_rows(
    context: Context,
    settings: Settings,
    title: str,
    rows: Rows,
    expert_set: ExpertSet,
    teachers: Sequence[str],
    vary: Vary = list,
) -> EncodedRows:
    """Of several teachers, a row gets the one with the top score from the router.

    A prompt that leaves no room for its answer is left out.
    """
    folder = context.scratch / os.urandom(8).hex()
    stored, shards = cache.save(folder / "experts", expert_set), rows.shards()
    work = [(s, _Teach(folder, n, stored, tuple(teachers), vary)) for n, s in enumerate(shards)]
    entries: dict[int, np.ndarray] = {}
    with context.progress.stage(title, len(rows)) as advance:
        for number, own in feed(context, settings, work, local=rows.local):
            entries[number] = own
            advance(len(shards[number]))
    return EncodedRows(folder, np.concatenate([entries[n] for n in sorted(entries)]))


@dataclass(frozen=True)
class _Teach:
    folder: Location
    shard: int
    expert_set: Location
    teachers: tuple[str, ...]
    vary: Vary

    def __call__(self, model: LoadedModel, samples: list[Sample]) -> np.ndarray:
        expert_set, runner, rows = cache.load(self.expert_set), model.engine.runner, []
        prompts = [each for each in self.vary(samples) if _fits(model, each, answers=False)]
        chosen = self._teachers_of(model, expert_set, prompts)
        for teacher in self.teachers:
            own = [each for each, name in zip(prompts, chosen, strict=True) if name == teacher]
            answered = _answered(model, expert_set, teacher, own)
            taught = runner.encode(answered, views=False, answers=True, past=True)
            runner.teach(taught, expert_set.experts[teacher])
            rows += taught
        return write_shard(self.folder, self.shard, rows)

    def _teachers_of(
        self, model: LoadedModel, expert_set: ExpertSet, prompts: list[Sample]
    ) -> list[str]:
        if len(self.teachers) == 1:
            return [*self.teachers] * len(prompts)
        requests = model.engine.answer(prompts, expert_set, route_only=True)
        return [max(self.teachers, key=r.answer().scores.__getitem__) for r in requests]


def _answered(
    model: LoadedModel, expert_set: ExpertSet, teacher: str, prompts: list[Sample]
) -> list[Sample]:
    """By the teacher's trained weights, also where its head would answer."""
    readout = replace(expert_set.readout_of(teacher), head=None)
    alone, route = replace(expert_set, readout={teacher: readout}), Route({teacher: 1.0}, {}, 0)
    requests = model.engine.answer(prompts, alone, [route] * len(prompts), skip_errors=True)
    samples = [
        replace(prompt, answers=(request.generation.text.strip(),), reply=None)
        for prompt, request in zip(prompts, requests, strict=True)
        if request.generation and not request.error
    ]
    return [each for each in samples if _fits(model, each, answers=True)]


def _fits(model: LoadedModel, sample: Sample, *, answers: bool) -> bool:
    try:
        with suppress(RowWarning):
            model.method.inspect(sample, answers=answers)
    except DataError:
        return False
    return True
