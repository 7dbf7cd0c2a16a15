"""What routing adds to the time to first token, with preset `cpu` at 512 pixels.

    python benchmarks/first_token.py

The forced side is given its expert, and skips the routing pass. Time does not depend on the
weights or the picture, so the experts are untrained and the pictures noise.
"""

import io
import time
from statistics import median

import numpy as np
import torch
from PIL import Image

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Sample, question_sample
from cfr_ray.data.weights import Weights
from cfr_ray.inference.engine import Engine
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Sampling
from cfr_ray.methods.base import TrainingData, load_method
from cfr_ray.routing.moments import Moments, stack
from cfr_ray.routing.router import Route, Router

QUESTION = "What is the sign in this picture for?\nAnswer the question using a single word."
DOMAINS, ROUNDS, CPU = "ABCDE", 9, torch.device("cpu")


def settings_for(scope: str) -> Settings:
    overrides = {"backbone.image_size": 512, "expert.scope": scope, "router.reject_rate": 0}
    return RequestedSettings.of("cpu", overrides).for_new_agent(bool)


def noise(seed: int) -> Sample:
    pixels = np.random.default_rng(seed).integers(256, size=(512, 512, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return question_sample(QUESTION, [Picture("noise", file.getvalue())])


def seconds(engine: Engine, request: Request) -> float:
    began = time.perf_counter()
    engine.run([request])
    seconds = time.perf_counter() - began
    engine.runner.advance([])
    return seconds


def main() -> None:
    settings = settings_for("all")
    engine = Engine(lambda: load_method(settings).runner(CPU), settings.generate)
    features = stack([row.features for row in engine.runner.encode([noise(0), noise(1)])])
    moments = {view: Moments.of(rows) for view, rows in features.items()}
    router = Router.solve(dict.fromkeys(DOMAINS, moments.copy), settings.router)
    forced = Route({DOMAINS[0]: 1.0}, {}, 0.0)
    for scope in ("all", "answer"):
        own = settings_for(scope)
        trainable = load_method(own).trainable(own, TrainingData([], True), CPU, torch.float32)
        expert = Weights(scope, trainable.export()["expert"].copy)
        expert_set = ExpertSet(1, router, dict.fromkeys(DOMAINS, expert), 1)
        pairs = [
            [
                seconds(engine, Request(noise(seed), expert_set, sampling=Sampling(1), route=route))
                for route in (None, forced)
            ]
            for seed in range(ROUNDS + 1)
        ][1:]
        routed, given = (median(side) for side in zip(*pairs, strict=True))
        ratio = median(a / b for a, b in pairs)
        print(f"expert.scope={scope}: routed {routed:.2f} s, forced {given:.2f} s, {ratio:.3f}×")


if __name__ == "__main__":
    main()
