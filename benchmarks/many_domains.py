"""The size of a home with 6 head domains and with 60, and the time of `gc` on the larger one.

    python benchmarks/many_domains.py text/*/

Each domain is two or three intents of the given `text` domains.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from halves import Rows, read_rows
from watching import CFR, watch

from cfr_ray import Agent

FEW, MANY = 6, 60
SETTINGS = {"expert.kind": "head", "data.holdout": 0.2, "review.margin": 100}


def domains_of(folders: list[Path]) -> list[Rows]:
    by_intent = defaultdict(list)
    for folder in folders:
        for row in read_rows(folder / "train.jsonl"):
            by_intent[folder, row["answer"]].append(row)
    intents = list(by_intent.values())
    return [[row for rows in intents[first::MANY] for row in rows] for first in range(MANY)]


def megabytes(home: Path) -> float:
    return sum(file.stat().st_size for file in home.rglob("*") if file.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    named = [(f"d{n}", rows) for n, rows in enumerate(domains_of(parser.parse_args().data))]
    with tempfile.TemporaryDirectory() as folder:
        home, sizes = Path(folder), []
        for part in (named[:FEW], named[FEW:]):
            done = Agent(home=home).learn(dict(part), config="cpu-text", overrides=SETTINGS)
            sizes.append(megabytes(home))
            print(f"{len(done.domains)} domains: {sizes[-1]:.0f} MB", flush=True)
        print(f"Growth: {sizes[1] / sizes[0]:.1f}×")
        print(f"gc --keep 1: {watch(*CFR, 'gc', '--keep=1', f'--home={home}')}")
        print(f"After it: {megabytes(home):.0f} MB")


if __name__ == "__main__":
    main()
