"""The prompted router: the plain backbone reads each expert's description, and names one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from string import ascii_lowercase

from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample, Turn
from cfr_ray.engine import Engine, Knowledge, Request
from cfr_ray.errors import InputError
from cfr_ray.evaluation.scorers import chosen_letter
from cfr_ray.method import Sampling
from cfr_ray.pipeline import cache
from cfr_ray.pipeline.compare.parts import Parts
from cfr_ray.pipeline.pool import stream
from cfr_ray.routing.router import Route, Router
from cfr_ray.settings import RouterSettings

MAX_EXPERTS = len(ascii_lowercase)
Picks = dict[tuple[int, int], int | None]
"""By (stage, row), the stage of the expert that was named. None if the reply names none."""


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


@dataclass(frozen=True)
class AskShard:
    samples: Location
    descriptions: list[str]
    stages: range

    def run(self, engine: Engine) -> Picks:
        nothing = Knowledge(0, Router((), RouterSettings(), {}), {})
        requests = {  # A row's stages follow one another, so they share its pass through the tower.
            (stage, row): Request(
                selection_prompt(sample, self.descriptions[: stage + 1]),
                nothing,
                sampling=Sampling(6),
                route=Route({}, {}, 0.0),
            )
            for row, sample in cache.load(self.samples)
            for stage in self.stages
        }
        with suppress(InputError):  # A prompt that the list makes too long names no expert.
            engine.run(list(requests.values()))
        picks: Picks = {}
        for (stage, row), request in requests.items():
            letter = chosen_letter(request.generation.text) if request.generation else None
            offered = ascii_lowercase[: stage + 1]
            picks[stage, row] = offered.index(letter) if letter and letter in offered else None
        return picks


def prompted_picks(parts: Parts, descriptions: list[str]) -> dict[str, Picks]:
    """For each domain, what its test rows get at each stage from its own on."""
    picks: dict[str, Picks] = {}
    work, targets, total = [], [], 0
    for first, domain in enumerate(parts.domains):
        folder, stages = parts.folder / f"{domain.name}.picks", range(first or 1, len(descriptions))
        # The first stage has one expert, so there is nothing to ask.
        picks[domain.name] = {} if first else {(0, row): 0 for row in range(len(domain.test))}
        for number, shard in enumerate(domain.test.shards()):
            if (file := folder / str(number)).is_file():
                picks[domain.name] |= cache.load(file)
            else:
                samples = cache.save(parts.scratch / f"{domain.name}.{number}.asked", shard)
                work.append(AskShard(samples, descriptions, stages))
                targets.append((domain.name, file))
                total += len(shard) * len(stages)
    with parts.progress.stage("Prompting the router", total) as advance:
        for unit, found in stream(parts.settings, work):
            name, file = targets[unit]
            cache.keep(file, found)
            picks[name] |= found
            advance(len(found))
    return picks
