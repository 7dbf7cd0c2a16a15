"""Take several tasks over at once from an empty agent, through real HTTP.

python benchmarks/two_tasks.py vqa/Sci fields

Each data set is a task, and each distinct question is sent once, in one random order. The stand-in
teacher answers from the labels, which also say whether the teacher would agree with our answers.
The traffic waits while the server learns, as if it were slow beside the learning.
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
from learned import Learned, in_order
from stand_in_teacher import StandInTeacher, key_of

from cfr_ray import Agent, Settings
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.feedback.log.lines import models_digest
from cfr_ray.feedback.log.reading import Log, read_log
from cfr_ray.teacher.agreement import agrees

LAST, LOOK_EVERY, REPORT_EVERY = 100, 10, 125


@dataclass(frozen=True)
class Answered:
    task: str
    is_ours: bool
    agrees: bool


def rows_of(data: Path) -> list[Sample]:
    """Return the distinct questions. Of a repeated one, the teacher has the last answer."""
    splits = Checker(Settings().reading).domain(find_files(Location.of(data)))
    samples = (sample for rows in splits for sample in in_order(rows))
    return [*{key_of(each.question, each.images): each for each in samples}.values()]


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


def wait_for_jobs(client: openai.OpenAI) -> None:
    began, latest = time.monotonic(), None
    while (jobs := client.get("/learning", cast_to=object)["jobs"]) and jobs[0]["is_active"]:
        latest = jobs[0]
        time.sleep(2)
    if latest:
        print(
            f"After {time.monotonic() - began:.0f} s of learning: {jobs[0]['message']}", flush=True
        )


def send(url: str, requests: list[tuple[str, Sample]], rate: float) -> list[Answered]:
    client, answered = openai.OpenAI(base_url=f"{url}/v1", api_key="unused"), []
    began = time.monotonic()
    for number, request in enumerate(requests, 1):
        due = time.monotonic() + 1 / rate
        answered.append(ask(client, *request))
        time.sleep(max(0, due - time.monotonic()))
        if number % LOOK_EVERY == 0:
            wait_for_jobs(client)
        if number % REPORT_EVERY == 0:
            ours = sum(each.is_ours for each in answered)
            experts = [model.id for model in client.models.list()][2:]
            seconds = time.monotonic() - began
            print(f"{seconds:.0f} s: {number} sent, {ours} ours, experts {experts}", flush=True)
    return answered


def report(task: str, answered: list[Answered], log: Log) -> None:
    ours = [each for each in answered if each.is_ours]
    last = sum(each.is_ours for each in answered[-LAST:])
    print(
        f"{task}: {len(ours)} of {len(answered)} answered here, and {last} of the last {LAST}. "
        f"The teacher would agree with {sum(each.agrees for each in ours)} of the {len(ours)}."
    )
    own = (line.takeover for line in log.requests if line.takeover.task == task)
    verdicts = [takeover.agreed for takeover in own if takeover.agreed is not None]
    print(f"  The server compared {len(verdicts)} with the teacher's, and {sum(verdicts)} agreed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--config", default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--rate", type=float, default=8, help="The most requests a second.")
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
            learn=True,  # For the route that lists the jobs.
            config=options.config,
            teacher=teacher.url,
            overrides={"teacher.model": "stand-in"},
        )
        with server as url:
            print(f"The page is at {url}", flush=True)
            answered = send(url, requests, options.rate)
        models = models_digest(Learned(str(folder / "home")).release.manifest.settings)
        log = read_log(LogFolder(Location.of(folder / "log")), "default", models)
    for data in options.data:
        report(data.name, [each for each in answered if each.task == data.name], log)


if __name__ == "__main__":
    main()
