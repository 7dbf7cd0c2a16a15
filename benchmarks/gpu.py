"""cfr-ray's model code beside transformers + PEFT, on a LLaVA 1.5 7B with random weights.

    python benchmarks/gpu.py            # one GPU with 40 GB
    python benchmarks/gpu.py --tiny     # the same steps on a tiny model, on any machine

It needs torch, transformers and peft, and neither an install of cfr-ray nor a download.
"""

import argparse
import copy
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from types import SimpleNamespace as Given
from typing import Any

import peft
import torch
import transformers

sys.path.append(str(Path(__file__).parents[1]))
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.weights import Weights
from cfr_ray.inference.runner import Generation, Sampling
from cfr_ray.methods.base import TrainingData
from cfr_ray.methods.lora.encoding import add_features
from cfr_ray.methods.lora.runner import LoraRunner
from cfr_ray.methods.lora.trainable import TrainableLora
from cfr_ray.models.backbone import Backbone, Pixels
from cfr_ray.models.hardware import local_device, training_dtype
from cfr_ray.routing.ridge import cholesky_solve

ROWS, TRAINING_ROWS, EXPERTS, WORDS, ANSWER, TOKENS = 16, 4, 4, 40, 8, 32
DEVICE = local_device()
DTYPE = training_dtype("auto", DEVICE) if DEVICE.type == "cuda" else torch.float32
# What the model code reads of the settings and the tokeniser, whose own classes need more packages.
SETTINGS: Any = Given(
    backbone=Given(revision=None),
    expert=Given(rank=32, alpha=64, dropout=0.0, projector=True, scope="all"),
    train=Given(workers=1, zero_stage=0, gradient_checkpointing=True),
    generate=Given(max_experts=EXPERTS, max_tokens=TOKENS),
)
PROMPTER: Any = Given(sees=True, limit=4096, stop_ids=[], decode=str)


def llava(tiny: bool) -> Any:
    """The defaults of LlavaConfig are the 7B model's."""
    config = transformers.LlavaConfig(image_token_index=3)
    if tiny:
        size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        size["num_attention_heads"] = 4
        vision = transformers.CLIPVisionConfig(image_size=28, patch_size=14, **size)
        text = transformers.LlamaConfig(vocab_size=200, **size)
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=text, image_token_index=3, image_seq_length=4
        )
    torch.manual_seed(0)
    with DEVICE:
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=DTYPE).eval()


def twin(model: Any) -> Any:
    """Modules of its own on the same weights, since each side wraps the layers that it is given."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def compare(title: str, ours: Callable[[], object], plain: Callable[[], object]) -> None:
    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    a, b = (median([seconds(side) for _ in range(4)][1:]) for side in (ours, plain))
    print(f"{title}: {a:.3f} s against {b:.3f} s, {b / a:.2f}× as fast", flush=True)


class Bench:
    def __init__(self, model: Any) -> None:
        self.model, config = model, model.config
        side, words = config.vision_config.image_size, (ROWS, WORDS)
        image = torch.full((ROWS, config.image_seq_length), config.image_token_id)
        self.ids = torch.cat([image, torch.randint(4, 200, words)], 1)
        self.pixels = torch.randn(ROWS, 3, side, side)
        self.backbone = Backbone("random", twin(model))

    def inputs(self, rows: slice) -> dict[str, torch.Tensor]:
        ids = self.ids[rows]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return self.backbone.place(inputs | {"pixel_values": self.pixels[rows]})

    @torch.no_grad()
    def encode(self) -> list[Encoded]:
        seen = self.backbone.see([Pixels([], {"pixel_values": p[None]}) for p in self.pixels])
        length = self.ids.shape[1]
        masks = {"words": self.ids[0] != 3, "learned": torch.arange(length) >= length - ANSWER}
        rows = [
            Encoded({"ids": ids, "image0": image, **masks}, length=length)
            for ids, image in zip(self.ids, seen, strict=True)
        ]
        add_features(rows, self.backbone.language_model(), ROWS)
        return rows

    def encoding(self) -> None:
        @torch.no_grad()
        def plain() -> object:
            output = self.model.model(**self.inputs(slice(ROWS)), use_cache=False)
            return output.last_hidden_state.float().mean(1).cpu()

        compare(f"Encoding {ROWS} images", self.encode, plain)

    def training(self) -> dict[str, bytes]:
        """Return the expert that our side trained."""
        rows = [row.tensors for row in self.encode()[:TRAINING_ROWS]]
        backbone = Backbone("random", twin(self.model))
        trainable = TrainableLora(SETTINGS, TrainingData([], has_images=True), PROMPTER, backbone)
        plain = self.adapted(trainable.export()["expert"], ["new"], is_trainable=True).train()
        plain.gradient_checkpointing_enable({"use_reentrant": False})
        inputs = self.inputs(slice(TRAINING_ROWS))
        labels = inputs["input_ids"].masked_fill(~rows[0]["learned"].to(DEVICE), -100)

        def step(model: Any, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            optimizer = torch.optim.AdamW(weights, 1e-4)

            def take() -> None:
                with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
                    value = loss()
                value.backward()
                optimizer.step()
                optimizer.zero_grad()

            return take

        compare(
            f"A training step on {TRAINING_ROWS} rows",
            step(trainable, lambda: trainable(rows) / (TRAINING_ROWS * ANSWER)),
            step(plain, lambda: plain(**inputs, labels=labels, use_cache=False).loss),
        )
        return trainable.export()["expert"]

    def solving(self) -> None:
        width = self.model.config.text_config.hidden_size
        features = torch.randn(2 * width, width, dtype=torch.float64)
        gram, right = features.T @ features, features[:30].T.contiguous()
        compare(
            f"The solve at width {width}, beside the CPU",
            lambda: cholesky_solve(gram.numpy(), right.numpy(), gpu=True),
            lambda: torch.cholesky_solve(right, torch.linalg.cholesky(gram)),
        )

    def decoding(self, expert: dict[str, bytes]) -> None:
        rows, names = self.encode(), [f"expert{number}" for number in range(EXPERTS)]
        runner = LoraRunner(SETTINGS, PROMPTER, Backbone("random", twin(self.model)))
        mixes = [((Weights(name, expert.copy), 1.0),) for name in names] * (ROWS // EXPERTS)
        plain = self.adapted(expert, names, autocast_adapter_dtype=False).eval()

        def ours() -> None:
            pairs = zip(rows, mixes, strict=True)
            answers = [Generation(row, mix, sampling=Sampling(TOKENS)) for row, mix in pairs]
            runner.start(answers)
            while not answers[0].finish_reason:
                runner.advance(answers)
            runner.advance([])

        def in_turn() -> None:
            for number, name in enumerate(names):
                plain.set_adapter(name, inference_mode=True)
                inputs = self.inputs(slice(number, None, EXPERTS))
                plain.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS)

        compare(f"{TOKENS} tokens for {ROWS} routed rows of {EXPERTS} experts", ours, in_turn)

    def adapted(self, expert: dict[str, bytes], names: list[str], **options: bool) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in expert.items():
                Path(folder, name).write_bytes(data)
            model = peft.PeftModel.from_pretrained(twin(self.model), folder, names[0], **options)
            for name in names[1:]:
                model.load_adapter(folder, name, **options)
        return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny, on_gpu = parser.parse_args().tiny, DEVICE.type == "cuda"
    if not (tiny or on_gpu):
        raise SystemExit("There is no GPU. --tiny runs without one.")
    transformers.logging.set_verbosity_error()
    print(torch.cuda.get_device_name() if on_gpu else "CPU", DTYPE)
    bench = Bench(llava(tiny))
    bench.encoding()
    bench.decoding(bench.training())
    if on_gpu:
        bench.solving()
        print(f"Peak memory: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
