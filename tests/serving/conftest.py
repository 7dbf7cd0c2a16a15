import os
import shutil
import signal
from contextlib import suppress
from dataclasses import dataclass

import httpx2 as httpx
import openai
import psutil
import pytest

from cfr_ray import Agent
from tests import talk, tiny
from tests.processes import Family, free_port, started, wait_until
from tests.serving.local import serving

SORRY = "I cannot help with that."
KEY = "a test key"


@dataclass
class Server:
    url: str
    agent: Agent
    family: Family

    def __post_init__(self):
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120
        )

    def health(self):
        return self.http.get("/health").json()

    def log(self):
        """The first word of each line."""
        return [line.split()[0] for line in self.family.err.read_text().splitlines()]

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@pytest.fixture(scope="package")
def server(trained, tmp_path_factory):
    """`cfr serve` on a copy of the trained agent. Stopping it is a test too."""
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    home = shutil.copytree(trained.home, folder / "home")
    settings = {
        "serve.max_replicas": 2,
        "serve.max_requests": 24,
        "serve.body_seconds": 3600,
        "serve.poll_seconds": 0.5,
        "serve.upscale_seconds": 4,
        "serve.downscale_seconds": 3,
        "generate.batch_size": 8,
    }
    command = ["-m", "cfr_ray", "serve", "--home", home, "--port", port, "--log", "log"]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    with started(command, folder, CFR_API_KEY=KEY) as family:
        wait_until(lambda: "Serving" in family.err.read_text() or family.process.poll() is not None)
        assert family.process.poll() is None, family.err.read_text()
        yield (server := Server(f"http://127.0.0.1:{port}", Agent(home=home), family))
        assert len(family.members()) > 5
        before, endless = family.err.read_text(), {"max_tokens": 500, "ignore_eos": True}
        stream = server.openai.chat.completions.create(
            model="base", messages=tiny.user("say"), n=128, stream=True, extra_body=endless
        )
        members = family.members()
        os.killpg(family.process.pid, signal.SIGINT)  # As a terminal does.
        for member in members:  # As systemd does.
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="The server is stopping"):
            list(stream)
        assert family.process.wait(120) == 0
        assert family.err.read_text() == before
        wait_until(lambda: not family.members(), 20)
        last = tiny.read_rows(max((folder / "log/requests").iterdir()))[-1]
        assert last["other_answers"]  # The stream that the stop cut short.


@pytest.fixture(scope="session")
def embedded(tmp_path_factory, llava, vit, domains):
    """Routed by embedders. `bank` has a head, and `colour` a closed-set LoRA that vLLM loads."""
    agent = Agent(home=tmp_path_factory.mktemp("embedded"))
    training = tiny.TRAINING | {"train.deepspeed": False}
    settings = {"backbone.model": llava, "expert.projector": "lora", "router.fallback": SORRY}
    settings |= {"router.image_embedder": vit, "router.image_embedder_size": 16, **tiny.SMALL}
    settings |= {"domains.bank.expert.kind": "head", "domains.colour.expert.kind": "lora"}
    agent.learn(
        {"bank": talk.rows("bank")}, domains["colour"], config="cpu", overrides=settings | training
    )
    return agent


@pytest.fixture(scope="session")
def api(embedded):
    with serving(embedded, poll_seconds=3600, body_seconds=3600) as running:
        yield running
