"""Time what the server adds to a request that it hands to the teacher, beside the embedder's time.

python benchmarks/handing_over.py text/banking

The stand-in teacher answers at once, and one request is open at a time. Each test row is timed
in four ways in turn: embedded in this process, sent straight to the teacher, and sent through the
server to a task with no expert and to one whose head answers first. With `teacher.audit=1`, the
teacher gets every request. The server keeps a log, and does not learn during the run.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import openai
import torch
from learned import Learned
from stand_in_teacher import StandInTeacher

from cfr_ray import Agent
from cfr_ray.data.sample import Sample
from cfr_ray.models.embedders import Embedders

WARM_UP = 25
EMBEDDER, DIRECT = "The embedder alone", "Straight to the teacher"


def ask(client: openai.OpenAI, task: str, sample: Sample) -> None:
    messages = [{"role": "user", "content": sample.question}]
    reply = client.chat.completions.create(model=task, messages=messages)
    if reply.choices[0].message.content != sample.answers[0]:
        raise SystemExit(f"This is not the teacher's answer: {reply}")


def milliseconds(
    ways: dict[str, Callable[[Sample], object]], samples: list[Sample]
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in ways}
    for sample in samples:
        for name, way in ways.items():
            began = time.perf_counter()
            way(sample)
            times[name].append(1000 * (time.perf_counter() - began))
    return {name: each[WARM_UP:] for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as temporary, StandInTeacher.from_files(data) as teacher:
        agent = Agent(home=Path(temporary, "home"))
        agent.learn(data, config="cpu-text", overrides={"expert.kind": "head"})
        learned = Learned(str(agent.home))
        embedders = Embedders(learned.release.manifest.settings.router, torch.device("cpu"))
        samples = list(learned.rows(data.name)[1])
        settings = {"teacher.model": "stand-in", "teacher.audit": 1}
        log = Path(temporary, "log")
        # A numbered release never changes, so no job takes a core.
        with agent.serve(
            port=0, release=1, log=log, teacher=teacher.url, overrides=settings
        ) as url:
            direct = openai.OpenAI(base_url=teacher.url, api_key="unused")
            through = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
            ways = {
                EMBEDDER: lambda sample: embedders.views([sample]),
                DIRECT: partial(ask, direct, "stand-in"),
                "Handed over, with no expert": partial(ask, through, "new"),
                "Handed over, after a head": partial(ask, through, data.name),
            }
            times = milliseconds(ways, samples)
    embedder, straight = median(times[EMBEDDER]), median(times[DIRECT])
    print(f"Over {len(times[DIRECT])} requests each:")
    for name, each in times.items():
        slow = quantiles(each, n=20)[-1]
        line = f"{name}: median {median(each):.1f} ms, 95th percentile {slow:.1f} ms"
        if name not in (EMBEDDER, DIRECT):
            added = median(each) - straight
            line += f"; {added:.1f} ms added, {added / embedder:.1f}× the embedder's"
        print(line)


if __name__ == "__main__":
    main()
