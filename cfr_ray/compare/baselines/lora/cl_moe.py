"""CL-MoE: Huai et al. 2025, Enhancing Multimodal Large Language Model with Dual Momentum
Mixture-of-Experts for Continual Visual Question Answering.

It trains as MoELoRA does. A domain's task-level weights are then its mean gate weights, and its
top two experts are typical of it. Each expert moves to λ·old + (1 − λ)·new, where λ is γ if the
expert is typical only of earlier domains, 1 − γ if only of the new one, and otherwise a half. A
row is answered with the mean of the gate's weights and those of the domain nearest its question.

Departures: MoELoRA's, and the task-level weights are per layer and from a sample of the prompts.
The nearest domain is found in the agent's `text` view.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cfr_ray.compare.baselines import buffer
from cfr_ray.compare.baselines.base import (
    Baseline,
    Experiment,
    HeldOut,
    Loaded,
    Part,
    TrainedExpert,
    derived,
    route_to,
)
from cfr_ray.compare.baselines.lora.adapters import Adapter
from cfr_ray.compare.baselines.lora.moelora import by_rank, generate, train_stage
from cfr_ray.compare.baselines.prototypes import Prototypes
from cfr_ray.data.encoded import Encoded, RowReader
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.routing.router import Route

TASKS_FILE = "task_weights.safetensors"
"""For each layer, [domains, experts]."""
_GAMMA, _TYPICAL, _SAMPLED_ROWS = 0.7, 2, 32


def momentum(earlier: Tensor, new: Tensor) -> Tensor:
    """Each expert's λ, from the task-level weights of the earlier domains and of the new one."""

    def typical(weights: Tensor) -> Tensor:
        top = weights.topk(min(_TYPICAL, len(new))).indices
        return torch.isin(torch.arange(len(new)), top).float()

    return 0.5 + (_GAMMA - 0.5) * (typical(earlier) - typical(new))


def build(experiment: Experiment, *, replay: bool = False) -> Baseline:
    names, experts = experiment.names, list[TrainedExpert]()
    for stage, name in enumerate(names):
        start = experts[-1] if stage else None
        tuned = train_stage(experiment, stage, start, replay=replay)
        merge = partial(_merged, start.weights if start else None, tuned.weights)
        experts.append(experiment.compute(f"{name} merged", merge, Part(name), tuned))
    prototypes = Prototypes(experiment, ["text"])

    def choose(stage: int, rows: HeldOut) -> list[Route]:
        return [route_to(f"{name} {stage}") for name in prototypes.nearest(stage, rows)]

    return Baseline(
        "CL-MoE",
        choose,
        {
            f"{name} {stage}": derived(name, [each.weights], partial(_for_task, each.weights, task))
            for stage, each in enumerate(experts)
            for task, name in enumerate(names[: stage + 1])
        },
        experts[-1].seconds,
        experts[-1].size + prototypes.size + (buffer.size(experiment) if replay else 0),
        answer=partial(_answer, experiment.settings.generate.max_tokens),
    )


def _merged(earlier: Weights | None, tuned: Weights, model: Loaded, rows: RowReader) -> Files:
    files, totals = tuned.read(), defaultdict[str, Tensor](lambda: torch.zeros(()))

    def add_up(name: str, weights: Tensor) -> Tensor:
        totals[name] = totals[name] + weights.flatten(0, -2).float().sum(0).cpu()
        return weights

    sample = np.random.default_rng(0).permutation(len(rows))[:_SAMPLED_ROWS]
    generate(model, files, [*map(rows.read, sample)], 1, add_up)
    tasks = {name: (total / total.sum())[None] for name, total in totals.items()}
    if earlier:
        old_files, new, layers = earlier.read(), Adapter.load(files), {}
        old, old_tasks = Adapter.load(old_files), safetensors.torch.load(old_files[TASKS_FILE])
        for name, own in tasks.items():
            (down, up), (old_down, old_up) = new.layers[name], old.layers[name]
            kept = by_rank(momentum(old_tasks[name], own[0]), len(down)).to(down)
            layers[name] = down.lerp(old_down, kept[:, None]), up.lerp(old_up, kept)
        tasks = {name: torch.cat([old_tasks[name], own]) for name, own in tasks.items()}
        files = files | replace(new, layers=layers).dump()
    return files | {TASKS_FILE: safetensors.torch.save(tasks)}


def _for_task(expert: Weights, task: int) -> Files:
    files = expert.read()
    own = {name: each[task] for name, each in safetensors.torch.load(files[TASKS_FILE]).items()}
    return files | {TASKS_FILE: safetensors.torch.save(own)}


def _answer(
    max_tokens: int | None, model: Loaded, expert: Weights, rows: Sequence[Encoded | Sample]
) -> list[str]:
    files = expert.read()
    task = {
        n: each.to(model.device) for n, each in safetensors.torch.load(files[TASKS_FILE]).items()
    }
    return generate(model, files, rows, max_tokens, lambda n, own: (own + task[n].to(own)) / 2)
