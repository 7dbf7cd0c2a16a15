"""Take several tasks over at once from an empty agent, through real HTTP.

python benchmarks/two_tasks.py vqa/Sci fields --config cpu

Each data set is a task, and each of its rows is sent once, in one random order. The stand-in
teacher answers from the labels, which also say whether the teacher would agree with our answers.
"""

import argparse
import base64
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
from learned import in_order
from stand_in_teacher import StandInTeacher

from cfr_ray import Agent, Settings
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample
from cfr_ray.teacher.agreement import agrees

LAST, REPORT_EVERY = 100, 125


@dataclass(frozen=True)
class Answered:
    task: str
    is_ours: bool
    agrees: bool


def rows_of(data: Path) -> list[Sample]:
    splits = Checker(Settings().reading).domain(find_files(Location.of(data)))
    return [sample for rows in splits for sample in in_order(rows)]


def ask(client: openai.OpenAI, task: str, sample: Sample) -> Answered:
    content: list[Any] = [
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data.decode()}"}}
        for data in (base64.b64encode(image.data) for image in sample.images)
    ]
    content.append({"type": "text", "text": sample.question})
    messages = [{"role": "user", "content": content}]
    reply = client.chat.completions.create(model=task, messages=messages)
    agreed = bool(agrees(reply.choices[0].message.content, sample.answers[0]))
    is_ours = reply.cfr["via"] != "teacher"
    if not (is_ours or agreed):
        raise SystemExit(f"The teacher's answer is not the row's: {reply}")
    return Answered(task, is_ours, agreed)


def send(url: str, requests: list[tuple[str, Sample]], rate: float) -> list[Answered]:
    client, answered = openai.OpenAI(base_url=f"{url}/v1", api_key="unused"), []
    began = time.monotonic()
    for number, request in enumerate(requests, 1):
        due = time.monotonic() + 1 / rate
        answered.append(ask(client, *request))
        time.sleep(max(0, due - time.monotonic()))
        if number % REPORT_EVERY == 0:
            ours = sum(each.is_ours for each in answered)
            experts = [model.id for model in client.models.list()][2:]
            seconds = time.monotonic() - began
            print(f"{seconds:.0f} s: {number} sent, {ours} ours, experts {experts}", flush=True)
    return answered


def report(task: str, answered: list[Answered]) -> None:
    ours = [each for each in answered if each.is_ours]
    last = sum(each.is_ours for each in answered[-LAST:])
    print(
        f"{task}: {len(ours)} of {len(answered)} answered here, and {last} of the last {LAST}. "
        f"The teacher would agree with {sum(each.agrees for each in ours)} of the {len(ours)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--config", default="cpu")
    parser.add_argument("--rate", type=float, default=2.5, help="The most requests a second.")
    parser.add_argument("--keep", type=Path, help="A new folder for the home and the log.")
    options = parser.parse_args()
    requests = [(data.name, sample) for data in options.data for sample in rows_of(data)]
    random.Random(0).shuffle(requests)
    with (
        tempfile.TemporaryDirectory() as temporary,
        StandInTeacher.from_files(*options.data) as teacher,
    ):
        folder = options.keep or Path(temporary)
        server = Agent(home=folder / "home").serve(
            port=0,
            log=folder / "log",
            config=options.config,
            teacher=teacher.url,
            overrides={"teacher.model": "stand-in"},
        )
        with server as url:
            print(f"The page is at {url}", flush=True)
            answered = send(url, requests, options.rate)
    for data in options.data:
        report(data.name, [each for each in answered if each.task == data.name])


if __name__ == "__main__":
    main()
