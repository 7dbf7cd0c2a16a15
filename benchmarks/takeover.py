"""Take a stand-in teacher's traffic over from an empty agent, and measure the promise.

    PYTHONPATH=. python benchmarks/takeover.py banking77 --out runs --plot docs/takeover.svg

Each run sends every row once over HTTP, in a random order. The server is the tests' own, which
needs no Ray, and its jobs and reviews run in its process. Requests wait while a job runs, as if
the traffic were slow. Each text is embedded once for all runs. A run that `--out` has is kept.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.request import Request, urlopen

import numpy as np
import torch
from stand_in_teacher import StandInTeacher
from takeover_plot import CHANGE_AT, Run, plot

from cfr_ray import Agent
from cfr_ray.config.settings import RouterSettings
from cfr_ray.models.embedders import Embedders
from cfr_ray.serving.lessons.learner import Learner
from tests.serving.local import serving

RUNS = [*(f"steady-{seed}" for seed in range(5)), "noisy-0", "changed-0", "new-0"]
TASK = "intents"
WRONG, CHANGED = 0.03, 0.1
LAST, REQUESTS_A_LOOK = 3000, 50
Row = tuple[str, str]


def read(folders: list[Path]) -> list[Row]:
    files = [folder / f"{split}.jsonl" for folder in folders for split in ("train", "test")]
    rows = (json.loads(line) for file in files for line in file.read_text().splitlines())
    return [(row["question"].strip(), row["answer"]) for row in rows]


def stream(rows: list[Row], kind: str, seed: int) -> list[Row]:
    """Return the questions in their order, each with what the teacher says if it is asked."""
    chance = random.Random(seed)
    rows = chance.sample(rows, len(rows))
    labels = sorted({answer for _, answer in rows})
    chosen = chance.sample(labels, round(CHANGED * len(labels)))
    if kind == "noisy":
        for at, (question, answer) in enumerate(rows):
            if chance.random() < WRONG:
                rows[at] = question, chance.choice([each for each in labels if each != answer])
    elif kind == "changed":  # Each chosen intent gets the next one's label, so no label is new.
        moved = dict(zip(chosen, chosen[1:] + chosen[:1], strict=True))
        rows[CHANGE_AT:] = [(asked, moved.get(said, said)) for asked, said in rows[CHANGE_AT:]]
    elif kind == "new":
        known = [row for row in rows if row[1] not in chosen]
        later = known[CHANGE_AT:] + [row for row in rows if row[1] in chosen]
        rows = known[:CHANGE_AT] + chance.sample(later, len(later))
    return rows


@contextmanager
def remembered(embeddings: dict[str, np.ndarray]) -> Iterator[None]:
    """Make the text embedder run only on texts that are not in `embeddings`."""
    embed = Embedders._embed_texts

    def embed_once(embedders: Embedders, texts: set[str]) -> dict[str, np.ndarray]:
        if new := {text for text in texts if text not in embeddings}:
            embeddings.update(embed(embedders, new))
        return {text: embeddings[text] for text in texts}

    with patch.object(Embedders, "_embed_texts", embed_once):
        yield


def ask(url: str, question: str) -> Any:
    body = {"model": TASK, "messages": [{"role": "user", "content": question}]}
    headers = {"Content-Type": "application/json"}
    with urlopen(
        Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    ) as reply:
        return json.load(reply)


def serve_newest(server: Any) -> None:
    """Return once the jobs that are due have ended, and their release is served."""
    server.log.writer.flush(60)
    before = server.http.get("/health").json()["release"]
    server.learner.catch_up()
    if server.http.get("/health").json()["release"] != before:
        time.sleep(0.3)  # The ingress asks the replica for its domains four times a second.


def run(rows: list[Row], out: Path, name: str) -> None:
    """Write who answered each request, and whether the teacher would have given that answer."""
    kind, seed = name.split("-")
    embeddings = dict(zip((row[0] for row in rows), np.load(out / "embeddings.npy"), strict=True))
    decisions, agreed, alarms = [], [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        remembered(embeddings),
        patch.object(Learner, "start"),  # Jobs start by the count of requests, not by the clock.
        StandInTeacher({}) as teacher,
    ):
        agent = Agent(home=Path(folder, "home"))
        # This releases the empty agent. The server that it returns, on Ray, is never started.
        agent.serve(teacher=teacher.url, config="cpu-text", overrides={"teacher.model": "big"})
        with serving(agent, teacher=teacher.url, log=f"{folder}/log") as server:
            for at, (question, answer) in enumerate(stream(rows, kind, int(seed)), 1):
                teacher.answers = {question: answer}
                reply = ask(server.url, question)
                decisions.append(reply["cfr"]["decision"])
                agreed.append(reply["choices"][0]["message"]["content"] == answer)
                if at % REQUESTS_A_LOOK == 0:
                    serve_newest(server)
                    promise = server.takeover.tasks.get(TASK).promise
                    alarms += [at] * (promise.figures().alarms - len(alarms))
            releases = server.jobs.registry.number("champion")
    assert len(teacher.requests) == len(decisions) - decisions.count("answer")
    record = {"decisions": decisions, "agreed": agreed, "alarms": alarms, "releases": releases}
    (out / f"{name}.json").write_text(json.dumps(record | {"outdated": [*promise.outdated()]}))


def describe(name: str, found: Run) -> str:
    spans = {"all": slice(None), f"the last {LAST}": slice(-LAST, None)}
    if name.startswith(("changed", "new")):
        spans |= {
            "the first 1000 after the change": slice(CHANGE_AT, CHANGE_AT + 1000),
            "the next 1000": slice(CHANGE_AT + 1000, CHANGE_AT + 2000),
            "the rest": slice(CHANGE_AT + 2000, None),
        }
    lines = [f"{name}: {found.audited():.1%} of sure requests audited, alarms by {found.alarms}"]
    lines += [
        f"  {title}: {found.here[span].mean():.1%} here, {found.agreement(span):.1%} agreed"
        for title, span in spans.items()
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, nargs="+", help="With train.jsonl and test.jsonl.")
    parser.add_argument("--out", type=Path, required=True, help="A folder for these data's runs.")
    parser.add_argument("--runs", nargs="+", default=RUNS, help="Each is KIND-SEED.")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    rows, out = read(options.data), options.out
    out.mkdir(parents=True, exist_ok=True)
    if not (out / "embeddings.npy").exists():
        embedders = Embedders(RouterSettings(), torch.device("cpu"))
        np.save(out / "embeddings.npy", embedders.texts([question for question, _ in rows]))
    missing = [name for name in options.runs if not (out / f"{name}.json").exists()]
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        list(pool.map(partial(run, rows, out), missing))
    runs = {name: Run.read(out / f"{name}.json") for name in options.runs}
    print("\n".join(describe(name, found) for name, found in runs.items()))
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
