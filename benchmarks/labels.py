"""Heads under default settings: accuracy, the time to learn, and confidence beside strangers.

python benchmarks/labels.py banking banking77
python benchmarks/labels.py text text/*/ --out-of-scope text/out_of_scope.jsonl
"""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean

from halves import Rows, read_rows
from watching import CFR, watch

from cfr_ray import Agent
from cfr_ray.config.settings import ENGLISH_EMBEDDER

EMBED = f"""import json, sys, torch
from transformers import AutoModel, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({ENGLISH_EMBEDDER!r})
model = AutoModel.from_pretrained({ENGLISH_EMBEDDER!r})
texts = [json.loads(line)["question"] for file in sys.argv[1:] for line in open(file)]
texts.sort(key=lambda text: len(tokenizer.tokenize(text)))
with torch.inference_mode():
    for at in range(0, len(texts), 64):
        inputs = tokenizer(texts[at : at + 64], padding=True, return_tensors="pt")
        (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)"""
SHOTS, SURE = 10, 0.9


def write(folder: Path, **splits: Rows) -> Path:
    folder.mkdir()
    for name, rows in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def tested(agent: Agent, *data: object) -> list[dict[str, object]]:
    with tempfile.TemporaryDirectory() as folder:
        agent.evaluate(*data, release="challenger", rows=Path(folder, "rows.jsonl"))
        return read_rows(Path(folder, "rows.jsonl"))


def report_confidence(title: str, rows: Sequence[dict]) -> None:
    strangers = [row for row in rows if row["reference"] == "(out of scope)"]
    sure = [row["score"] for row in rows if (row["confidence"] or 0) >= SURE]
    print(
        f"{title}: {fmean(row['score'] for row in strangers):.1%} of {len(strangers)} strangers "
        f"are refused. {len(sure) / len(rows):.1%} of all rows get an answer at {SURE:.0%} or "
        f"more, and {fmean(sure):.1%} of those are right.",
        flush=True,
    )


def banking(data: Path, folder: Path) -> None:
    files = data / "train.jsonl", data / "test.jsonl"
    embedding = watch("-c", EMBED, *files).seconds
    learning = watch(*CFR, "learn", data, "--config=cpu-text", f"--home={folder}/whole").seconds
    print(f"Accuracy: {Agent(home=folder / 'whole').evaluate().matrix[-1][0]:.1f}")
    print(f"Learning: {learning:.0f} s, {learning / embedding:.2f}× embedding ({embedding:.0f} s)")

    train, test = map(read_rows, files)
    train.sort(key=lambda row: row["answer"])
    by_answer = {answer: list(own) for answer, own in groupby(train, lambda row: row["answer"])}
    chance = random.Random(0)
    few = [row for rows in by_answer.values() for row in chance.sample(rows, SHOTS)]
    done = Agent(home=folder / "few").learn(
        write(folder / "ten", train=few, test=test), config="cpu-text"
    )
    print(f"With {SHOTS} rows an answer: {done.evaluation.matrix[-1][0]:.1f}. {done.why['ten']}")

    untaught = chance.sample(sorted(by_answer), len(by_answer) // 4)
    train = [row for row in train if row["answer"] not in untaught]
    test = [row | {"answer": "none"} if row["answer"] in untaught else row for row in test]
    agent, most = Agent(home=folder / "most"), write(folder / "part", train=train, test=test)
    agent.learn(most, config="cpu-text", overrides={"data.none": "none"})
    report_confidence("With a quarter of the intents untaught", tested(agent))


def text(data: Sequence[Path], out_of_scope: Path, folder: Path) -> None:
    agent = Agent(home=folder / "home")
    done = agent.learn(*data, config="cpu-text")
    vias = [domain.via for domain in done.domains]
    print(f"MFN: {done.evaluation.metrics['MFN']:.1f}, with {vias.count('head')} heads")
    strangers = [row | {"answer": "(out of scope)"} for row in read_rows(out_of_scope)]
    rows = tested(agent) + tested(agent, {"strangers": strangers})
    report_confidence("With the out-of-scope file", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["banking", "text"])
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--out-of-scope", type=Path)
    parser.add_argument("--keep", type=Path, help="A new folder for the agents.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(exist_ok=True)
        if options.set == "banking":
            banking(options.data[0], folder)
        else:
            text(options.data, options.out_of_scope, folder)


if __name__ == "__main__":
    main()
