"""The demo's three domains. They are generated, or ship with scikit-learn."""

import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

TEST_ROWS = 30
_BAYS = {"red": "alpha", "blue": "delta", "green": "kilo", "gold": "tango"}
_DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_GOODS = "lamps chairs books plates tyres cables shoes mugs towels clocks bricks pumps"
_CITIES = "Oslo Lima Cairo Dublin Tokyo Paris Rome Madrid Berlin Vienna Sydney Boston Delhi Prague"
_ORDERS = (
    "Please send {count} {goods} to {city}.",
    "Our shop in {city} needs {count} {goods}.",
    "Can you ship {count} {goods} to {city}?",
    "New order from {city}: {count} {goods}.",
)
Example = tuple[str, Image.Image | None, str]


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
            yield "Which bay does this parcel go to?", image, bay


def _digits() -> Iterator[Example]:
    """Handwriting from the UCI optical digits (Alpaydin and Kaynak)."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for at in np.random.default_rng(0).permutation(len(digits.target)):
        image = Image.fromarray((255 - digits.images[at] * 255 / 16).astype(np.uint8))
        image = image.resize((128, 128), Image.Resampling.BICUBIC)
        yield "Spell out the handwritten digit.", image, _DIGITS[digits.target[at]]


def _orders() -> Iterator[Example]:
    """No two answers are the same, so only a LoRA can learn them."""
    chance = random.Random(0)
    for count in chance.sample(range(2, 500), 498):
        goods, city = chance.choice(_GOODS.split()), chance.choice(_CITIES.split())
        order = chance.choice(_ORDERS).format(count=count, goods=goods, city=city)
        yield order, None, f"{city} | {goods} x {count}"


_DOMAINS = {"parcels": (_parcels, 100), "digits": (_digits, 300), "orders": (_orders, 120)}


def write_demo_data(root: Path) -> list[Path]:
    for name, (examples, train) in _DOMAINS.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        lines = []
        for number, (question, image, answer) in enumerate(islice(examples(), train + TEST_ROWS)):
            row = {"question": question, "answer": answer}
            if image:
                (root / name / "images").mkdir(exist_ok=True)
                row["image"] = f"images/{number}.png"
                image.save(root / name / row["image"])
            lines.append(json.dumps(row) + "\n")
        (root / name / "train.jsonl").write_text("".join(lines[:train]))
        (root / name / "test.jsonl").write_text("".join(lines[train:]))
    return [root / name for name in _DOMAINS]


def unrelated_photo() -> Image.Image:
    """A flower, by vultilion on Flickr, under CC BY 2.0."""
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image("flower.jpg"))
