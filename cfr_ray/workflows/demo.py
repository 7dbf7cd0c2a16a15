"""`cfr demo`: two image domains, from wrong to right, on data that needs no download."""

import json
import random
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image, ImageDraw

from cfr_ray.evaluation.scorers import exact_match
from cfr_ray.registry.home import Home
from cfr_ray.results import Answer, Demo, DemoDomain, Released

_TRAIN_ROWS, _TEST_ROWS = 48, 16
# Small enough for ten minutes on two slow cores.
_SETTINGS = {"backbone.image_size": 128, "train.learning_rate": 5e-4, "train.zero_stage": 0}
_BAYS = {"red": "alpha", "blue": "delta"}
_DIGITS = ["zero", "one"]
Example = tuple[Image.Image, str]


class Agent(Protocol):
    """What the demo uses of the public `Agent`."""

    name: str

    @property
    def home(self) -> Path | None: ...
    @property
    def learn(self) -> Callable[..., Released]: ...
    @property
    def ask(self) -> Callable[..., Answer]: ...


def _parcels() -> Iterator[Example]:
    """A warehouse rule that no model can know: a parcel's colour decides its bay."""
    chance = random.Random(0)
    while True:
        for colour, bay in _BAYS.items():
            image = Image.new("RGB", (128, 128), (chance.randint(190, 245),) * 3)
            draw = ImageDraw.Draw(image)
            x, y, width, height = (chance.randint(*r) for r in [(6, 40)] * 2 + [(52, 80)] * 2)
            draw.rectangle((x, y, x + width, y + height), colour, "black", 2)
            draw.line((x + width // 2, y, x + width // 2, y + height), "tan", 6)
            yield image, bay


def _digits() -> Iterator[Example]:
    """Handwriting from the UCI optical digits (Alpaydin and Kaynak), which scikit-learn ships."""
    from sklearn.datasets import load_digits

    digits = load_digits(n_class=len(_DIGITS))
    for pixels, digit in zip(digits.images, digits.target, strict=True):
        image = Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8))
        yield image.resize((128, 128), Image.Resampling.BICUBIC), _DIGITS[digit]


_DOMAINS = {
    "parcels": ("Which bay does this parcel go to?", _parcels),
    "digits": ("Spell out the handwritten digit.", _digits),
}


def write_demo_data(root: Path) -> list[Path]:
    for name, (question, examples) in _DOMAINS.items():
        (root / name / "images").mkdir(parents=True, exist_ok=True)
        rows = []
        for number, (image, answer) in zip(
            range(_TRAIN_ROWS + _TEST_ROWS), examples(), strict=False
        ):
            image.save(root / name / f"images/{number}.png")
            row = {"image": f"images/{number}.png", "question": question, "answer": answer}
            rows.append(json.dumps(row) + "\n")
        (root / name / "train.jsonl").write_text("".join(rows[:_TRAIN_ROWS]))
        (root / name / "test.jsonl").write_text("".join(rows[_TRAIN_ROWS:]))
    return [root / name for name in _DOMAINS]


def run_demo(agent: Agent, data: Path) -> Demo:
    folders = write_demo_data(data)
    released = agent.learn(*folders, config="cpu", overrides=_SETTINGS)
    evaluation, domains = released.evaluation, []
    for folder in folders:
        rows = [json.loads(line) for line in (folder / "test.jsonl").read_text().splitlines()]

        def ask(row: dict[str, str], expert: str, tokens: int, folder: Path = folder) -> str:
            image = folder / row["image"]
            reply = agent.ask(
                row["question"], image, expert=expert, release=released.release, max_tokens=tokens
            )
            return reply.answer or ""

        plain = [ask(row, "base", 4) for row in rows]  # No right answer is longer.
        right = sum(exact_match(a, [row["answer"]]) for a, row in zip(plain, rows, strict=True))
        column = [row[evaluation.domains.index(folder.name)] for row in evaluation.matrix]
        domains.append(
            DemoDomain(
                name=folder.name,
                question=rows[0]["question"],
                reference=rows[0]["answer"],
                answer_before=ask(rows[0], "base", 16),
                answer_after=ask(rows[0], "auto", 16),
                accuracy_before=100 * right / len(rows),
                accuracy_learned=next(value for value in column if value is not None),
                accuracy_now=column[-1],
            )
        )
    image = str(folders[0] / f"images/{_TRAIN_ROWS + 1}.png")
    commands = [["ask", domains[0].question, "--image", image], ["serve"], ["evaluate"]]
    flags = ["--agent", agent.name]
    if agent.home and agent.home != Home.find().folder:
        flags += ["--home", str(agent.home)]
    to_try = [shlex.join(["cfr", *command, *flags]) for command in commands]
    return Demo(**dict(released), demo=domains, try_next=[*to_try, "cfr learn YOUR_DATA"])
