"""An agent that has learned the first half of each `text` domain. The rest stands for traffic."""

import argparse
import json
import shutil
from pathlib import Path

from cfr_ray import Agent

LEARNED = 300
SETTINGS = {"train.validation": 0, "train.min_steps": 0, "train.deepspeed": False}
Rows = list[dict[str, str]]


def read_rows(file: Path) -> Rows:
    return [json.loads(line) for line in file.read_text().splitlines()]


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("data", nargs="+", type=Path)
    made.add_argument("--folder", type=Path, required=True, help="Keeps the agent for other runs.")
    return made


def learned(data: list[Path], folder: Path, kind: str, copy: str) -> tuple[Agent, dict[str, Rows]]:
    """A copy of the agent to change, and each domain's other rows."""
    rest = {}
    for source in data:
        lines = (source / "train.jsonl").read_text().splitlines(keepends=True)
        (own := folder / "data" / source.name).mkdir(parents=True, exist_ok=True)
        (own / "train.jsonl").write_text("".join(lines[:LEARNED]))
        shutil.copyfile(source / "test.jsonl", own / "test.jsonl")
        rest[source.name] = [*map(json.loads, lines[LEARNED:])]
    settings = SETTINGS | {"expert.kind": kind, "review.margin": 100}
    halves = [folder / "data" / name for name in rest]
    Agent(home=folder / kind).learn(*halves, config="cpu-text", overrides=settings)
    shutil.rmtree(home := folder / f"{kind}-{copy}", ignore_errors=True)
    return Agent(home=shutil.copytree(folder / kind, home)), rest
