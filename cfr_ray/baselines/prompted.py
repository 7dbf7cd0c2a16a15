"""The prompted router: the plain backbone reads each expert's description, and names one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from string import ascii_lowercase

from cfr_ray.baselines.base import Baseline, Experiment, all_to, over_own_experts, route_to
from cfr_ray.data.sample import Sample, Turn
from cfr_ray.evaluation.scorers import chosen_letter
from cfr_ray.routing.kind import row_count
from cfr_ray.routing.router import Route

MAX_EXPERTS = len(ascii_lowercase)
_REPLY_TOKENS = 6


def build(experiment: Experiment) -> Baseline:
    names = experiment.names
    prompts = {
        name: partial(_prompts, experiment.descriptions, first) for first, name in enumerate(names)
    }
    replies = experiment.ask_backbone("Prompting the router", prompts, _REPLY_TOKENS)

    def choose(stage: int, domain: str) -> list[Route]:
        if stage == 0:  # There is one expert, so nothing was asked.
            return all_to(experiment, domain, names[0])
        offered = dict(zip(ascii_lowercase, names[: stage + 1], strict=False))
        rows = range(row_count(experiment.test_features(domain)))
        letters = (chosen_letter(replies[domain][stage, row]) for row in rows)
        return [route_to(offered.get(letter or "")) for letter in letters]

    return over_own_experts(experiment, "Prompted router", choose)


def _prompts(descriptions: Sequence[str], first: int, sample: Sample) -> dict[int, Sample]:
    """For each stage from the row's own on."""
    stages = range(first or 1, len(descriptions))
    return {stage: selection_prompt(sample, descriptions[: stage + 1]) for stage in stages}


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
