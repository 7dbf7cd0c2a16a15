"""`cfr demo`: three domains from wrong to right, and a photo that belongs to none."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from cfr_ray.config.command_line import cfr_command
from cfr_ray.evaluation.scorers import exact_match
from cfr_ray.results import Answer, Demo, DemoDomain, Released
from cfr_ray.runtime.progress import Progress
from cfr_ray.workflows.demo.data import unrelated_photo, write_demo_data

_SETTINGS = {
    "backbone.image_size": 128,
    "router.image_embedder_size": 112,
    "domains.parcels.expert.kind": "head",
    "domains.digits.expert.kind": "head",
    "train.learning_rate": 5e-4,
    "train.min_steps": 60,
    "train.max_steps": 60,
    "train.refit_rows": 0,
    "train.zero_stage": 0,
}
_LONGEST_ANSWER = 12


class Agent(Protocol):
    """What the demo uses of the public `Agent`."""

    name: str

    @property
    def home(self) -> Path | None: ...
    @property
    def learn(self) -> Callable[..., Released]: ...
    @property
    def ask(self) -> Callable[..., Answer]: ...


def run_demo(agent: Agent, data: Path) -> Demo:
    folders = write_demo_data(data)
    released = agent.learn(*folders, config="cpu", overrides=_SETTINGS)
    evaluation, domains = released.evaluation, []
    ask = partial(agent.ask, release=released.release)
    firsts = []
    for folder in folders:
        rows = [json.loads(line) for line in (folder / "test.jsonl").read_text().splitlines()]
        plain = _plain_answers(ask, folder, rows)
        right = sum(exact_match(a, [row["answer"]]) for a, row in zip(plain, rows, strict=True))
        column = [row[evaluation.domains.index(folder.name)] for row in evaluation.matrix]
        firsts.append(_images(folder, rows[0]))
        after = ask(rows[0]["question"], firsts[-1])
        domains.append(
            DemoDomain(
                name=folder.name,
                question=rows[0]["question"],
                reference=rows[0]["answer"],
                answer_before=plain[0],
                answer_after=after.answer or "",
                via=after.via,
                accuracy_before=100 * right / len(rows),
                accuracy_learned=next(value for value in column if value is not None),
                accuracy_now=column[-1],
            )
        )
    unrelated, image = ask(domains[0].question, unrelated_photo()), str(firsts[0][0])
    commands = [["ask", domains[0].question, "--image", image], ["serve"], ["evaluate"]]
    commands.append(["learn", "YOUR_DATA"])
    return Demo(
        **dict(released),
        demo=domains,
        try_next=[cfr_command(*words) for words in commands],
        unrelated=unrelated,
    )


def _plain_answers(ask: Callable[..., Answer], folder: Path, rows: list[Any]) -> list[str]:
    answers, title = [], f"{folder.name}: asking the plain backbone"
    with Progress(shown=True).stage(title, len(rows)) as advance:
        for row in rows:
            images = _images(folder, row)
            reply = ask(row["question"], images, expert="base", max_tokens=_LONGEST_ANSWER)
            answers.append(reply.answer or "")
            advance(1)
    return answers


def _images(folder: Path, row: dict[str, str]) -> list[Path]:
    return [folder / row["image"]] if "image" in row else []
