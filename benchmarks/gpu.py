"""cfr-ray's encoder, training loop, solve and engine beside transformers + PEFT, at 7B size.

    python benchmarks/gpu.py            # one GPU with 40 GB
    python benchmarks/gpu.py --tiny     # the same steps on a tiny model, on any machine

The model is a LLaVA 1.5 with random weights. It needs no download and no install of cfr-ray, and
neither Ray, MLflow, DeepSpeed nor pydantic.
"""

import argparse
import copy
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import peft
import tokenizers
import torch
import torch.distributed as dist
import transformers
import yaml
from PIL import Image

sys.path.append(str(Path(__file__).parents[1]))
from cfr_ray.data.images import Picture
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample, question_sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.inference.engine import Engine
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Sampling
from cfr_ray.methods.base import TrainingData
from cfr_ray.methods.lora.runner import LoraRunner
from cfr_ray.methods.lora.trainable import TrainableLora
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.hardware import local_device, training_dtype
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.models.quantizing import import_bitsandbytes
from cfr_ray.routing.moments import Moments, stack
from cfr_ray.routing.router import Router
from cfr_ray.runtime.private_home import LOOPBACK
from cfr_ray.training.loop import TrainingLoop
from cfr_ray.training.result import load_result

ROWS, BATCH, EPOCHS, EXPERTS, WORDS, ANSWER, TOKENS = 32, 8, 3, 4, 40, 8, 32
DEVICE = local_device()
DTYPE = training_dtype("auto", DEVICE) if DEVICE.type == "cuda" else torch.float32
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% for p in m.content %}{{ p.text or '<image>' }} "
    "{% endfor %}{% endfor %}{{ 'assistant ' if add_generation_prompt }}"
)
SETTINGS = """
backbone: {revision: null, max_tokens: 2048, image_size: null, pad_images: false, system: null,
  quantize: null, tiling: false, dtype: auto}
expert: {scope: all, projector: true, rank: 32, alpha: 64, dropout: 0.0}
generate: {max_experts: 16, prefill_tokens: null}
router: {kind: gaussian, reject_rate: 0, by_name: false, shrinkage: 0.5, own_share: 0.3,
  small_domain_bonus: 3.0}
train: {workers: 1, seed: 0, deepspeed: false, zero_stage: 2, gradient_checkpointing: true,
  micro_batch_size: null, optimizer: adamw, learning_rate: 0.0005, projector_learning_rate: 0.001,
  weight_decay: 0.0, min_steps: 0, max_steps: null, warmup: 0.03, schedule: cosine, clip: 1.0,
  checkpoint_minutes: 5.0}
"""


def settings_for(folder: Path) -> Any:
    """The settings that these steps read, as plain attributes."""
    values = yaml.safe_load(SETTINGS)
    values["backbone"]["model"] = str(folder)
    values["encode"] = {"batch_size": BATCH}
    values["generate"] |= {"batch_size": ROWS, "cache_tokens": ROWS * 768}
    values["train"] |= {"batch_size": BATCH, "epochs": EPOCHS}
    values["train"]["dtype"] = str(DTYPE).removeprefix("torch.")
    return SimpleNamespace(**{name: SimpleNamespace(**each) for name, each in values.items()})


def llava(folder: Path, *, tiny: bool) -> Any:
    """Write its config and processor. The defaults of LlavaConfig are the 7B model's."""
    parts = {}
    if tiny:
        size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        size["num_attention_heads"] = 4
        parts["vision_config"] = transformers.CLIPVisionConfig(image_size=28, patch_size=14, **size)
        parts["text_config"] = transformers.LlamaConfig(vocab_size=200, **size)
    config = transformers.LlavaConfig(image_token_index=3, **parts)
    words = ["<unk>", "<pad>", "</s>", "<image>", "user", "assistant"]
    words += map(str, range(len(words), config.text_config.vocab_size))
    by_word = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    (
        backend := tokenizers.Tokenizer(by_word)
    ).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(words[:4])
    side = config.vision_config.image_size
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side),
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="</s>", pad_token="<pad>"
        ),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    config.save_pretrained(folder)
    torch.manual_seed(0)
    with DEVICE:
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=DTYPE).eval()


def twin(model: Any) -> Any:
    """Modules of its own on the same weights, since each side wraps the layers that it is given."""
    shared = {id(p): torch.nn.Parameter(p.data, False) for p in model.parameters()}
    return copy.deepcopy(model, shared)


def compare(title: str, ours: Callable[[], object], plain: Callable[[], object], runs: int) -> Any:
    """Return both sides' seconds. A first run of each is left out."""

    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    both = [median([seconds(side) for _ in range(1 + runs)][1:]) for side in (ours, plain)]
    report(title, *both)
    return np.array(both)


def report(title: str, ours: float, plain: float) -> None:
    print(f"{title}: {ours:.3f} s against {plain:.3f} s, {plain / ours:.2f}× as fast", flush=True)


class Rows(list[Any]):
    """Encoded rows in memory, as the training loop reads them."""

    read = list.__getitem__

    @property
    def index(self) -> np.ndarray:
        return np.array([(r.length, r.targets) for r in self], [("length", int), ("targets", int)])


class Bench:
    def __init__(self, folder: Path, *, tiny: bool) -> None:
        self.folder, self.model, self.settings = (
            folder,
            llava(folder, tiny=tiny),
            settings_for(folder),
        )
        self.prompter, self.random = Prompter(self.settings.backbone), np.random.default_rng(0)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.runner = LoraRunner(self.settings, self.prompter, Backbone("random", twin(self.model)))
        self.samples = self.new_samples()
        self.expert: Files = {}

    def new_samples(self) -> list[Sample]:
        samples = []
        for _ in range(ROWS):
            pixels = self.random.integers(256, size=(336, 336, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
            texts = [" ".join(map(str, self.random.integers(6, 200, n))) for n in (WORDS, ANSWER)]
            asked = question_sample(texts[0], [Picture("noise", file.getvalue())])
            samples.append(Sample(asked.turns, asked.images, (texts[1],)))
        return samples

    def inputs(self, samples: list[Sample], *, answers: bool = False) -> Any:
        texts = [
            f"user <image> {each.question} assistant " + f"{each.answers[0]} </s>" * answers
            for each in samples
        ]
        images = [Image.open(io.BytesIO(each.images[0].data)) for each in samples]
        return self.processor(text=texts, images=images, return_tensors="pt").to(DEVICE, DTYPE)

    @torch.no_grad()
    def features(self, model: Any, inputs: Any) -> torch.Tensor:
        output = model(**inputs, use_cache=False, output_hidden_states=True, logits_to_keep=1)
        return output.hidden_states[-1].float().mean(1).cpu()

    def learning(self) -> None:
        rows, batches = Rows(), [self.samples[at : at + BATCH] for at in range(0, ROWS, BATCH)]

        def encode() -> None:
            rows[:] = self.runner.encode(self.samples, answers=True)

        def train() -> None:
            def build(_: torch.dtype) -> TrainableLora:
                backbone = Backbone("random", twin(self.model))
                return TrainableLora(
                    self.settings, TrainingData(rows, True), self.prompter, backbone
                )

            folder = Location.of(tempfile.mkdtemp(dir=self.folder))
            TrainingLoop(rows, self.settings.train, folder, DEVICE, lambda _: None).run(build)
            self.expert = load_result(folder).weights["expert"]

        def plain_training() -> None:
            model = self.adapted(["new"], is_trainable=True).train()
            model.gradient_checkpointing_enable({"use_reentrant": False})
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)
            for batch in batches * EPOCHS:
                inputs = self.inputs(batch, answers=True)
                labels = inputs["input_ids"].clone()
                labels[:, : -ANSWER - 1] = -100
                with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
                    loss = model(**inputs, labels=labels, use_cache=False).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(weights, 1)
                optimizer.step()
                optimizer.zero_grad()
            model.save_pretrained(self.folder / "plain")

        def plain_encoding() -> None:
            for batch in batches:
                self.features(self.model, self.inputs(batch))

        seconds = compare(f"Encoding {ROWS} images", encode, plain_encoding, 3)
        seconds += compare(f"Training for {EPOCHS} epochs", train, plain_training, 1)
        report("Learning, which is both", *seconds)

    def solving(self) -> Router:
        """The default router, for domains whose rows lie around those of the samples."""
        centres = stack([row.features for row in self.runner.encode(self.samples[:EXPERTS])])
        moments = {
            f"expert{number}": {
                view: Moments.of(rows[number] + self.random.normal(0, 0.01, (512, rows.shape[1])))
                for view, rows in centres.items()
            }.copy
            for number in range(EXPERTS)
        }

        def solve(gpu: bool = DEVICE.type == "cuda") -> Router:
            return Router.solve(moments, self.settings.router, gpu=gpu)

        if DEVICE.type == "cuda":
            compare(
                f"The solve for {EXPERTS} domains, beside the CPU", solve, lambda: solve(False), 1
            )
        return solve()

    def serving(self, router: Router) -> None:
        """Both route each request by the backbone. Its expert is then given, so that all answer."""
        names = list(router.names)
        experts = ExpertSet(1, router, {n: Weights(n, self.expert.copy) for n in names}, TOKENS)
        engine = Engine(lambda: self.runner, self.settings.generate)
        plain = self.adapted(names, autocast_adapter_dtype=False).eval()
        fresh = [list(zip(self.new_samples(), names * ROWS, strict=False)) for _ in range(4)]

        def ours() -> None:
            sampling = Sampling(TOKENS, ignore_eos=True)
            engine.run([Request(sample, experts, name, sampling) for sample, name in fresh.pop()])

        def in_turn() -> None:
            for sample, name in fresh.pop():
                inputs = self.inputs([sample])
                with plain.disable_adapter():
                    self.features(plain, inputs)
                plain.set_adapter(name, inference_mode=True)
                plain.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS)

        compare(f"{TOKENS} tokens for {ROWS} requests to {EXPERTS} experts", ours, in_turn, 1)

    def adapted(self, names: list[str], **options: bool) -> Any:
        for name, data in self.expert.items():
            (self.folder / "expert").mkdir(exist_ok=True)
            (self.folder / "expert" / name).write_bytes(data)
        folder = self.folder / "expert"
        model = peft.PeftModel.from_pretrained(twin(self.model), folder, names[0], **options)
        for name in names[1:]:
            model.load_adapter(folder, name, **options)
        return model


def main() -> None:
    global ROWS, BATCH, TOKENS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    if tiny := parser.parse_args().tiny:
        ROWS, BATCH, TOKENS = 4, 2, 4
    elif DEVICE.type != "cuda":
        raise SystemExit("There is no GPU. Pass --tiny to try the steps on the CPU.")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
    import_bitsandbytes()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), tiny=tiny)
        bench.learning()
        bench.serving(bench.solving())


if __name__ == "__main__":
    main()
