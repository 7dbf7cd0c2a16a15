"""The prompted router: the plain backbone reads each expert's description, and names one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from string import ascii_lowercase

from cfr_ray.compare.baselines.base import (
    Baseline,
    Choose,
    Experiment,
    HeldOut,
    all_to,
    over_own_experts,
    route_to,
)
from cfr_ray.data.sample import Sample, Turn
from cfr_ray.data.weights import Weights
from cfr_ray.evaluation.scorers import chosen_letter
from cfr_ray.routing.router import Route

MAX_EXPERTS = len(ascii_lowercase)
_REPLY_TOKENS = 6


def build(experiment: Experiment) -> Baseline:
    return over_own_experts(experiment, "Prompted router", by_asking(experiment))


def by_asking(experiment: Experiment, routers: Mapping[int, Weights] = {}) -> Choose:
    """`routers` are LoRAs to ask at each stage. If it names no expert, the backbone answers."""
    names, descriptions = experiment.names, experiment.descriptions()

    @cache
    def replies(rows: HeldOut) -> dict[tuple[int, int], str]:
        prompts = partial(_prompts, descriptions, rows.stages)
        return experiment.ask(rows, prompts, _REPLY_TOKENS, routers)

    def choose(stage: int, rows: HeldOut) -> list[Route]:
        if stage == 0:  # There is one expert, so nothing is asked.
            return all_to(rows, names[0])
        offered = dict(zip(ascii_lowercase, names[: stage + 1], strict=False))
        letters = (chosen_letter(replies(rows)[stage, row]) for row in range(len(rows)))
        return [route_to(offered.get(letter or "")) for letter in letters]

    return choose


def _prompts(descriptions: Sequence[str], stages: range, sample: Sample) -> dict[int, Sample]:
    return {n: selection_prompt(sample, descriptions[: n + 1]) for n in stages if n}


def selection_prompt(sample: Sample, descriptions: Sequence[str]) -> Sample:
    options = zip(ascii_lowercase.upper(), descriptions, strict=False)
    lines = [
        f'Someone asks: "{sample.question}"',
        "Which expert should answer that?",
        *(f"{letter}. {description}" for letter, description in options),
        "Answer with the letter.",
    ]
    parts = [*(None for _ in sample.images), "\n".join(lines)]
    return replace(sample, turns=(Turn.of("user", parts),))
