"""What `/health` tells of the engine."""

from cfr_ray.methods.lora.runner import LoraRunner
from tests.processes import wait_until


def test_health_says_when_the_plain_step_stands_in(api, monkeypatch):
    monkeypatch.setattr(LoraRunner, "problem", "Decoding uses the slower plain step.")
    wait_until(lambda: api.http.get("/health").json()["problems"] == [LoraRunner.problem])
    monkeypatch.undo()
    wait_until(lambda: api.http.get("/health").json()["status"] == "ok")
