"""The endpoint beside a plain transformers + PEFT loop, on an agent learned with backbone.yaml.

    python benchmarks/serving.py --home HOME

Both sides route each request and then generate 32 tokens, with the same dtype and threads.
"""

import argparse
import base64
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
import openai
from learned import Learned, in_order
from plain import Plain

from cfr_ray import Agent
from cfr_ray.data.sample import Sample

CLIENTS, EXPERTS, TOKENS, ROUNDS, SINGLES = 16, 4, 32, 3, 8


def distinct_images(agent: Learned) -> list[Sample]:
    """Test rows of four domains in turn, with no image twice."""
    columns = []
    for name in list(agent.moments)[:EXPERTS]:
        rows = in_order(agent.rows(name)[1])
        columns.append({sample.images[0].digest: sample for sample in rows}.values())
    return list(chain.from_iterable(zip(*columns, strict=False)))


def plain_latencies(agent: Learned, samples: list[Sample]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        plain = Plain.of_export(agent.export(Path(folder)))
    latencies = []
    for sample in samples:
        began = time.perf_counter()
        inputs = plain.inputs([{"question": sample.question, "image": sample.images[0].load()}])
        (expert,) = plain.route(inputs)
        plain.generate(inputs, expert, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        latencies.append(time.perf_counter() - began)
    return latencies


def stream(client: openai.OpenAI, sample: Sample) -> tuple[float, float]:
    """Return the seconds to the first token and to the last."""
    url = f"data:image/jpeg;base64,{base64.b64encode(sample.images[0].data).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": sample.question},
    ]
    began, first = time.perf_counter(), None
    for chunk in client.chat.completions.create(
        model="auto",
        messages=[{"role": "user", "content": content}],
        max_tokens=TOKENS,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    ):
        first, usage = first or time.perf_counter() - began, chunk.usage
    if usage.completion_tokens != TOKENS:
        raise SystemExit(f"An answer had {usage.completion_tokens} tokens.")
    return first, time.perf_counter() - began


def routing_seconds(url: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return next(float(x.split()[1]) for x in lines if x.startswith("cfr_routing_seconds_sum"))


def measure(url: str, samples: list[Sample], clients: int) -> tuple[float, float]:
    """Print the time to first token. Return requests a second, and the median latency."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    routed, began = routing_seconds(url), time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        first, last = np.array(list(pool.map(lambda sample: stream(client, sample), samples))).T
    rate = len(samples) / (time.perf_counter() - began)
    p50, p95 = np.percentile(first, [50, 95])
    share = (routing_seconds(url) - routed) / first.sum()
    print(f"{clients} clients: first token p50 {p50:.2f} s, p95 {p95:.2f} s; routing {share:.0%}")
    return rate, float(np.median(last))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", required=True)
    agent = Learned(parser.parse_args().home)
    samples = distinct_images(agent)
    warm_up, singles, crowd = (
        samples[:EXPERTS],
        samples[EXPERTS:][:SINGLES],
        samples[-CLIENTS * ROUNDS :],
    )
    plain = plain_latencies(agent, warm_up[:1] + singles)[1:]
    with Agent(home=agent.home).serve(port=0, release="challenger") as url:
        print("Warm-up, ", end="")
        measure(url, warm_up, EXPERTS)
        _, latency = measure(url, singles, 1)
        rate, _ = measure(url, crowd, CLIENTS)
    plain_rate = 1 / np.mean(plain)
    print(f"Requests a second: {rate:.2f} against {plain_rate:.2f}, {rate / plain_rate:.2f}×")
    print(f"One client's latency: {latency:.2f} s against {np.median(plain):.2f} s")


if __name__ == "__main__":
    main()
