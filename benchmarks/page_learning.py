"""Time 15 labels becoming a live head, by the calls that the inbox page makes.

python benchmarks/page_learning.py text/banking text/kitchen_and_dining

The server knows the first domain. Requests from the second are turned away, and get the data's own
labels. The clock runs from the press of Learn until the new domain answers. The baseline is
`cfr learn` on the same rows, in a new process.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from clients import chat

from cfr_ray import Agent

NAME, LABELS, ROWS_A_LABEL = "taught", 3, 5
Rows = list[dict[str, str]]


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def ask(url: str, row: dict[str, str]) -> Any:
    return call(f"{url}/v1/chat/completions", chat(row["question"], model="auto"))


def read(file: Path) -> Rows:
    return [json.loads(line) for line in file.read_text().splitlines()]


def label_some(url: str, rows: Rows) -> dict[str, dict[str, str]]:
    """Label turned-away requests of the first few answers, and return their rows by reply id."""
    labelled = {}
    for answer in [*dict.fromkeys(row["answer"] for row in rows)][:LABELS]:
        asked = ((ask(url, row), row) for row in rows if row["answer"] == answer)
        refused = ((reply, row) for reply, row in asked if reply["cfr"]["expert"] is None)
        for _ in range(ROWS_A_LABEL):
            reply, row = next(refused)
            call(f"{url}/v1/feedback", {"id": reply["id"], "answer": answer})
            labelled[reply["id"]] = row
    return labelled


def learn_from_the_page(url: str, labelled: dict[str, dict[str, str]]) -> float:
    """Return the seconds until the new domain answers."""
    began = time.perf_counter()
    requests = [{"id": identity} for identity in labelled]
    job = call(f"{url}/v1/learning/requests", {"domain": NAME, "requests": requests})
    while job["is_active"]:
        time.sleep(0.5)
        [job] = call(f"{url}/v1/learning")["jobs"]
    print(job["message"], *job["warnings"], sep="\n")
    route = ask(url, next(iter(labelled.values())))["cfr"]
    if (route["expert"], route["via"]) != (NAME, "head"):
        raise SystemExit(f"The new head does not answer: {route}")
    seconds = time.perf_counter() - began
    print(*call(f"{url}/v1/learning/jobs/{job['id']}")["accuracy"], sep="\n")
    return seconds


def learn_by_command(home: Path, rows: Rows) -> float:
    (file := home.parent / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    command = [sys.executable, "-m", "cfr_ray", "learn", f"{NAME}={file}", "--home", str(home)]
    began = time.perf_counter()
    subprocess.run([*command, "--set", "expert.kind=head"], check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("known", type=Path)
    parser.add_argument("new", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        agent = Agent(home=folder / "home")
        head = {f"domains.{options.known.name}.expert.kind": "head"}
        agent.learn(options.known, config="cpu-text", overrides=head)
        copy = shutil.copytree(folder / "home", folder / "copy")
        with agent.serve(port=0, log=folder / "log", learn=True) as url:
            labelled = label_some(url, read(options.new / "train.jsonl"))
            call(f"{url}/v1/inbox")  # The page has loaded before anyone presses Learn.
            seconds = learn_from_the_page(url, labelled)
            answers = {row["answer"] for row in labelled.values()}
            unseen = [row for row in read(options.new / "test.jsonl") if row["answer"] in answers]
            given = [ask(url, row)["choices"][0]["message"]["content"] for row in unseen]
        baseline = learn_by_command(copy, [*labelled.values()])
    right = sum(answer == row["answer"] for answer, row in zip(given, unseen, strict=True))
    print(f"{len(labelled)} labels are live after {seconds:.1f} s.")
    print(f"That is {seconds / baseline:.1f}× the {baseline:.1f} s of `cfr learn` alone.")
    print(f"Unseen rows of those {len(answers)} answers: {right} of {len(unseen)} are right.")


if __name__ == "__main__":
    main()
