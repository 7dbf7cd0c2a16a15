"""Generate receipts with known fields, every other one as a PDF and the rest as PNG.

python benchmarks/receipts.py FOLDER
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SHOPS = [
    "Elm",
    "Fir",
    "Oak",
    "Ash",
    "Yew",
    "Birch",
    "Cedar",
    "Maple",
    "Rowan",
    "Alder",
    "Hazel",
    "Larch",
]
KINDS = ["Market", "Cafe", "Bakery", "Deli"]
GOODS = [
    "tea",
    "milk",
    "rice",
    "soap",
    "eggs",
    "bread",
    "jam",
    "salt",
    "oil",
    "soup",
    "figs",
    "nuts",
]
SIDE, LINE = 512, 56


def receipt(chance: random.Random) -> tuple[Image.Image, dict[str, object]]:
    cents = {
        name: chance.randrange(50, 2000) for name in chance.sample(GOODS, chance.randint(1, 3))
    }
    prices = {name: f"{each / 100:.2f}" for name, each in cents.items()}
    fields: dict[str, object] = {"shop": f"{chance.choice(SHOPS)} {chance.choice(KINDS)}"}
    lines = [(fields["shop"], "")]
    if chance.random() < 0.7:
        fields["date"] = f"{chance.randint(1, 28):02}/{chance.randint(1, 12):02}/2025"
        lines.append((fields["date"], ""))
    fields["items"] = [{"name": name, "price": price} for name, price in prices.items()]
    fields["total"] = f"{sum(cents.values()) / 100:.2f}"
    lines += [*prices.items(), ("TOTAL", fields["total"])]
    image = Image.new("RGB", (SIDE, SIDE), (chance.randint(235, 255),) * 3)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(chance.randint(34, 42))
    left, top = chance.randint(20, 70), chance.randint(20, 120)
    for number, (text, amount) in enumerate(lines):
        draw.text((left, top + number * LINE), str(text), "black", font)
        draw.text((SIDE - left, top + number * LINE), str(amount), "black", font, "ra")
    return image.rotate(chance.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor="white"), fields


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=120)
    parser.add_argument("--test", type=int, default=40)
    options, chance = parser.parse_args(), random.Random(0)
    options.folder.mkdir()
    for split in ("train", "test"):
        rows = []
        for number in range(getattr(options, split)):
            image, fields = receipt(chance)
            name = f"{split}-{number}.{('pdf', 'png')[number % 2]}"
            image.save(options.folder / name, resolution=200)
            rows.append({"image": name, "question": "Read this receipt.", "answer": fields})
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (options.folder / f"{split}.jsonl").write_text(text)


if __name__ == "__main__":
    main()
