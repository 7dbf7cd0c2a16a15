"""Whether a 30-row domain learns better from the nearest domain's LoRA than afresh.

    python benchmarks/warm_start.py NEAR SMALL [SMALL ...]

NEAR is learned first. Each SMALL is cut to 30 training rows, and scored on 100 of the others.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from cfr_ray import Agent
from cfr_ray.evaluation.scorers import exact_match

ROWS, SCORED = 30, 100
SETTINGS = {"expert.kind": "lora", "generate.max_tokens": 8, "train.deepspeed": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("near", type=Path)
    parser.add_argument("small", type=Path, nargs="+")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, Agent(home=home) as agent:
        near = SETTINGS | {"train.max_steps": 100}
        agent.learn(options.near / "train.jsonl", config="cpu-text", overrides=near)
        for folder in options.small:
            rows = [*map(json.loads, (folder / "train.jsonl").read_text().splitlines())]
            random.Random(0).shuffle(rows)
            for start in ("fresh", "nearest"):
                overrides = SETTINGS | {"train.start": start}
                learned = agent.learn({"small": rows[:ROWS]}, overrides=overrides, replace=True)
                scored = rows[ROWS:][:SCORED]
                answers = agent.predict(scored, expert="small", release=learned.release)
                pairs = zip(answers, scored, strict=True)
                right = sum(exact_match(a["answer"], [row["answer"]]) for a, row in pairs)
                print(f"{folder.name}, {start}: {right} of {SCORED} right", flush=True)


if __name__ == "__main__":
    main()
