"""The speed of encoding, of training and of the router's solve, each beside a plain way."""

import gc
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import peft
import torch
import torch.distributed as dist
from gpu_card import DEVICE, DTYPE, Card, now, seconds
from gpu_model import RandomModel

from cfr_ray.config.values import with_values
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample
from cfr_ray.methods.base import TrainingData
from cfr_ray.methods.lora.method import LoraMethod
from cfr_ray.methods.lora.trainable import TrainableLora
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.hardware import total_bytes
from cfr_ray.routing.moments import Moments, stack
from cfr_ray.routing.router import Router
from cfr_ray.runtime.private_home import LOOPBACK
from cfr_ray.training import fallbacks
from cfr_ray.training.loop import TrainingLoop

EPOCHS = 3
"""The first is not timed. It includes compiling."""
PLAIN_ROWS_A_PASS = 4
"""So many fit 80 GB without checkpointing, which the plain loop needs on a smaller card."""


class Rows(list[Any]):
    """Encoded rows in memory, as the training loop reads them."""

    read = list.__getitem__

    @property
    def index(self) -> np.ndarray:
        return np.array([(r.length, r.targets) for r in self], [("length", int), ("targets", int)])


def measure(model: RandomModel, card: Card) -> None:
    samples = model.samples(model.settings.train.batch_size * (1 if model.tiny else 4))
    rows = encoding(model, samples)
    if DEVICE.type == "cuda":
        solving(model, rows)
    tokens = (EPOCHS - 1) * sum(row.length for row in rows)
    ours = tokens / training_seconds(model, rows)
    gc.collect()
    plain = tokens / plain_training_seconds(model, samples)
    gc.collect()
    # A frozen weight takes a multiplication and an addition in each of the two directions.
    limit = card.flops / (4 * model.layer_weights)
    print(
        f"Training: {ours:,.0f} tokens a second against {plain:,.0f}, {ours / plain:.2f}× as fast. "
        f"The limit is {limit:,.0f}",
        flush=True,
    )


def encoding(model: RandomModel, samples: Sequence[Sample]) -> Rows:
    """Time the encoder, and return its rows."""
    runner, plain_model, size = model.runner(), model.twin(), model.settings.encode.batch_size

    @torch.no_grad()
    def plain() -> None:
        for at in range(0, len(samples), size):
            inputs = model.plain_inputs(samples[at : at + size])
            output = plain_model(
                **inputs, use_cache=False, output_hidden_states=True, logits_to_keep=1
            )
            output.hidden_states[-1].float().mean(1).cpu()

    ours = seconds(lambda: runner.encode(samples, answers=True), 1)
    _report(f"Encoding {len(samples)} rows", ours, seconds(plain, 1))
    return Rows(runner.encode(samples, answers=True))


def solving(model: RandomModel, rows: Rows) -> None:
    """Time the router's solve for four domains, each of which lies around one of the rows."""
    random, centres = np.random.default_rng(0), stack([row.features for row in rows[:4]])
    moments = {
        f"domain{number}": {
            view: Moments.of(each[number] + random.normal(0, 0.01, (512, each.shape[1])))
            for view, each in centres.items()
        }.copy
        for number in range(4)
    }

    def solve(*, gpu: bool) -> float:
        return seconds(lambda: Router.solve(moments, model.settings.router, gpu=gpu), 1)

    _report("The solve for 4 domains, beside the CPU", solve(gpu=True), solve(gpu=False))


def training_seconds(model: RandomModel, rows: Rows) -> float:
    """Return the time of the training loop's later epochs, with the settings of a long run."""
    changes = {"epochs": EPOCHS, "min_steps": 0, "deepspeed": False, "compile": not model.tiny}
    settings = with_values(model.settings, {f"train.{k}": v for k, v in changes.items()})
    memory = LoraMethod(settings).footprint(DEVICE).for_passes(settings, True)
    ends: dict[int, float] = {}

    def build(_: torch.dtype) -> TrainableLora:
        backbone = Backbone("random", model.twin())
        return TrainableLora(settings, TrainingData(rows, True), model.prompter, backbone, memory)

    def after_step(step: int) -> None:
        ends[step] = now()

    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    (folder := model.folder / "training").mkdir()
    TrainingLoop(rows, settings.train, Location.of(folder), DEVICE, after_step).run(build)
    dist.destroy_process_group()
    for note in fallbacks.notes(Location.of(folder)):
        print(f"Note: {note}")
    steps = len(rows) // settings.train.batch_size
    return ends[EPOCHS * steps] - ends[steps]


def plain_training_seconds(model: RandomModel, samples: Sequence[Sample]) -> float:
    """Return the same for a plain loop on padded rows, whose images are processed in advance."""
    config = model.lora_config(modules_to_save=["visual.merger"])
    adapted = peft.get_peft_model(model.twin(), config).train()
    if DEVICE.type == "cuda" and total_bytes(DEVICE) < 70e9:
        adapted.gradient_checkpointing_enable({"use_reentrant": False})
    weights = [weight for weight in adapted.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()
    optimizer = torch.optim.AdamW(weights, model.settings.train.learning_rate, fused=True)
    passes = [
        model.plain_inputs(samples[at : at + PLAIN_ROWS_A_PASS], answers=True)
        for at in range(0, len(samples), PLAIN_ROWS_A_PASS)
    ]
    learned = len(samples[0].answers[0]) + 1
    passes_a_step, ends = model.settings.train.batch_size // PLAIN_ROWS_A_PASS, []
    for _ in range(EPOCHS):
        for number, inputs in enumerate(passes, 1):
            with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
                logits = adapted(**inputs, use_cache=False, logits_to_keep=learned + 1).logits
            targets = inputs["input_ids"][:, -learned:]
            loss = torch.nn.functional.cross_entropy(logits[:, :-1].float().mT, targets)
            (loss / passes_a_step).backward()
            if number % passes_a_step == 0:
                torch.nn.utils.clip_grad_norm_(weights, 1)
                optimizer.step()
                optimizer.zero_grad()
        ends.append(now())
    return ends[-1] - ends[0]


def _report(title: str, ours: float, plain: float) -> None:
    print(f"{title}: {ours:.3f} s against {plain:.3f} s, {plain / ours:.2f}× as fast", flush=True)
