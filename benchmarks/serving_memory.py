"""The server's memory over 2,000 requests, on the tiny agent that the tests keep.

python benchmarks/serving_memory.py
"""

import os
import random
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil

from cfr_ray import Agent

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))
from tests import tiny  # noqa: E402

REQUESTS, STEP = 2000, 400


def ask(client: openai.OpenAI, number: int) -> None:
    chance = random.Random(number)
    question = " ".join(chance.choices(tiny.WORDS.split(), k=chance.randint(1, 20)))
    reply = client.chat.completions.create(
        model=chance.choice(["auto", "base"]),
        messages=tiny.user(question, tiny.png(seed=number)),
        stream=number % 2 == 0,
    )
    list(reply)


def megabytes(title: str) -> int:
    children = psutil.Process().children(recursive=True)
    return sum(c.memory_info().rss for c in children if title in " ".join(c.cmdline())) >> 20


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(ROOT / "tests/stored/format-1.tar.xz", folder)
        os.environ["CFR_BACKBONE_FOLDER"] = f"{folder}/backbone"
        with Agent(home=f"{folder}/home").serve(port=0) as url, ThreadPoolExecutor(16) as pool:
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
            for done in range(STEP, REQUESTS + 1, STEP):
                list(pool.map(ask, [client] * STEP, range(done - STEP, done)))
                sizes = f"replica {megabytes(':replica')} MiB, ingress {megabytes(':ingress')} MiB"
                print(f"After {done} requests: {sizes}", flush=True)


if __name__ == "__main__":
    main()
