"""Ray Train's expert against one trained by a plain PEFT loop on the same batches."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import peft
import psutil
import pytest
import safetensors.torch
import torch

from cfr_ray import Settings, TrainingError
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.location import Location
from cfr_ray.methods.base import TrainingData, load_method
from cfr_ray.methods.lora.trainable import TrainableLora
from cfr_ray.models.memory import Footprint, PassMemory
from cfr_ray.runtime.executor import Context, TrainingPlan
from cfr_ray.runtime.in_process import InProcess
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.encoded_rows import EncodedRows, write_shard
from cfr_ray.stages.train import train_experts
from cfr_ray.training import fallbacks, optimizers
from cfr_ray.training.fallbacks import STARTS_AGAIN
from cfr_ray.training.schedule import Schedule
from cfr_ray.training.validation import Validation
from tests import tiny
from tests.plain import Plain
from tests.processes import wait_until, workers_named


def settings_of(llava, scope="all", dropout=0, projector=True, bits=None, **train):
    # 11 rows in batches of 5 end on a batch of one, which leaves a second worker idle.
    train = {
        "epochs": 2,
        "min_steps": 0,
        "batch_size": 5,
        "learning_rate": 1e-2,
        "dtype": "float32",
        **train,
    }
    return Settings(
        backbone={"model": str(llava), "quantize": bits},
        expert={"rank": 4, "alpha": 8, "scope": scope, "dropout": dropout, "projector": projector},
        train=train,
    )


@pytest.fixture(autouse=True)
def quick_collections():
    """As in a training worker. ZeRO-3 and a halved micro-batch both collect garbage."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def samples(domains):
    rows, _ = Checker(Settings().data).domain(find_files(Location.of(domains["mixed"])))
    return [sample for shard in rows.shards() for sample in shard.read()]


@pytest.fixture
def train(samples, tmp_path):
    def run(settings, cached=None, executor=None, name="run", held_out=(), then=None):
        runner, folder = load_method(settings).runner(torch.device("cpu")), Location.of(tmp_path)
        encoded = runner.encode(samples, answers=True)
        index = [write_shard(folder, 0, encoded[:cached])]
        if cached:
            index.append(write_shard(folder, 1, encoded[cached:], samples[cached:]))
        rows = EncodedRows(folder, np.concatenate(index))
        plan = TrainingPlan(
            settings,
            TrainingData(rows, True, validation=rows.take(held_out) or None),
            folder / name,
        )
        context = Context(executor or InProcess(), folder, Progress(shown=False))
        later = [replace(plan, settings=then, folder=folder / "next")] if then else []
        first, *_ = train_experts(context, name, [plan, *later])
        return first

    return run


def plain_training(settings, samples):
    plain, recipe = Plain(settings.backbone.model, bits=settings.backbone.quantize), settings.train
    options = {"modules_to_save": ["multi_modal_projector"]}
    if settings.expert.scope == "answer":
        options = tiny.activated(settings.backbone.model)
    layers = r".*language_model.*_proj"
    if settings.expert.projector == "lora":
        layers, options = rf"{layers}|.*projector\.linear_\d", {}
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=layers, **options)
    torch.manual_seed(recipe.seed)
    model = peft.get_peft_model(plain.model, config)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(
        [
            {
                "params": [p for n, p in trainable.items() if "projector" not in n],
                "lr": recipe.learning_rate,
            },
            {
                "params": [p for n, p in trainable.items() if "projector" in n],
                "lr": recipe.projector_learning_rate,
            },
        ],
        weight_decay=0,
    )
    schedule, losses = Schedule(len(samples), recipe), []
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule.rate)
    for batch in schedule.batches():
        terms = []
        for sample in (samples[row] for row in batch):
            inputs = plain.inputs(sample.question, [picture.data for picture in sample.images])
            answer = torch.tensor(plain.tokenizer.encode(f" {sample.answers[0]}</s>"))
            ids = torch.cat([inputs["input_ids"][0], answer])[None]
            logits = model(input_ids=ids, pixel_values=inputs.get("pixel_values")).logits[0]
            terms.append(
                torch.nn.functional.cross_entropy(
                    logits[-len(answer) - 1 : -1], answer, reduction="none"
                )
            )
        loss = torch.cat(terms).mean()
        (loss + 0 * sum(p.sum() for p in trainable.values())).backward()
        torch.nn.utils.clip_grad_norm_(trainable.values(), recipe.clip)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
        losses.append(loss.item())
    return peft.get_peft_model_state_dict(model), losses


def weights_of(trained):
    return safetensors.torch.load(trained.weights["expert"]["adapter_model.safetensors"])


def assert_same(trained, settings, samples):
    weights, losses = plain_training(settings, samples)
    np.testing.assert_allclose(trained.losses, losses, rtol=2e-3, atol=1e-4)
    torch.testing.assert_close(weights_of(trained), weights, atol=2e-3, rtol=0)


def test_two_workers_under_zero_3_train_what_one_plain_loop_does(
    train, llava, samples, ray_executor
):
    """The cache has room for only half of the rows, so the workers encode the others again."""
    settings = settings_of(llava, workers=2, zero_stage=3, micro_batch_size=2)
    # The same workers then load a second model, as they do for the next domain.
    then = settings_of(llava, workers=2, zero_stage=3, max_steps=1)
    trained = train(settings, cached=5, executor=ray_executor, held_out=[0, 1, 7], then=then)
    assert_same(trained, settings, samples)
    alone = train(settings_of(llava, deepspeed=False), name="alone", held_out=[0, 1, 7])
    assert trained.validation_losses == pytest.approx(alone.validation_losses, rel=1e-2)


def test_an_expert_for_answers_alone_trains_as_pefts_activated_lora(train, llava, samples):
    settings = settings_of(llava, "answer", deepspeed=False, gradient_checkpointing=True)
    trained = train(settings)
    assert_same(trained, settings, samples)
    config = json.loads(trained.weights["expert"]["adapter_config.json"])
    assert config["alora_invocation_tokens"] == tiny.cue(llava) and not config["modules_to_save"]


def test_a_lora_on_the_projector_trains_as_pefts_does(train, llava, samples):
    settings = settings_of(llava, projector="lora", deepspeed=False)
    assert_same(train(settings), settings, samples)


@pytest.mark.parametrize(("bits", "deepspeed"), [("4bit", True), ("8bit", False)])
def test_a_quantised_backbone_trains_as_pefts_qlora(train, llava, samples, bits, deepspeed):
    settings = settings_of(llava, bits=bits, deepspeed=deepspeed, epochs=4)
    # Validation at step 10 puts the layers in eval mode, and two more steps follow.
    assert_same(train(settings, held_out=[0, 1, 7]), settings, samples)


def test_under_zero_3_only_the_tower_and_projector_are_loaded_whole(train, llava, monkeypatch):
    start, whole = TrainableLora.__init__, set()

    def look(self, settings, data, prompter, backbone, memory):
        whole.update(n.split(".")[1] for n, p in backbone.model.named_parameters() if p.numel())
        start(self, settings, data, prompter, backbone, memory)

    monkeypatch.setattr(TrainableLora, "__init__", look)
    train(settings_of(llava, zero_stage=3, dtype="bfloat16", max_steps=2), cached=5)
    assert whole == {"vision_tower", "multi_modal_projector"}


@pytest.mark.parametrize("options", [{"deepspeed": False}, {"zero_stage": 0}], ids=str)
def test_float16_repeats_a_step_that_overflows_and_follows_float32(
    train, llava, monkeypatch, options
):
    """SGD's step is proportional to the gradient, so a scale that is not undone would show."""
    monkeypatch.setattr(optimizers, "_FIRST_SCALE_POWER", 20)
    recipe = {"optimizer": "sgd", "clip": 0, "learning_rate": 0.1, "epochs": 1, **options}
    exact = train(settings_of(llava, **recipe), name="exact")
    forward, passes = TrainableLora.forward, []
    monkeypatch.setattr(TrainableLora, "forward", lambda *a: passes.append(1) or forward(*a))
    half = train(settings_of(llava, dtype="float16", **recipe))
    assert len(passes) > len(half.losses) == 3
    torch.testing.assert_close(
        *map(weights_of, (half, exact)), atol=2e-3, rtol=0, check_dtype=False
    )


@pytest.mark.parametrize("options", [{"deepspeed": False}, {"dtype": "float16"}], ids=str)
def test_a_loss_that_is_not_finite_fails_the_run(train, llava, tmp_path, options):
    with pytest.raises(TrainingError, match="not finite"):
        train(settings_of(llava, learning_rate=1e30, **options))
    assert not (tmp_path / "run").exists()


def run_out_of_memory(monkeypatch, beyond_rows, after_passes=0):
    """The allocator fails in the backward pass, when some gradients are already there."""
    forward, passes, failed = TrainableLora.forward, [], []

    def limited(self, rows):
        assert all(earlier() in (None, self) for earlier in failed), "a failed model is alive"
        passes.append(len(rows))
        if len(rows) <= beyond_rows or len(passes) <= after_passes:
            return forward(self, rows)
        failed.append(weakref.ref(self))

        def fail_later(module, inputs, output):
            output.register_hook(lambda _: torch.empty(2**60, dtype=torch.uint8))

        with self.model.decoder.layers[0].register_forward_hook(fail_later):
            return forward(self, rows)

    monkeypatch.setattr(TrainableLora, "forward", limited)
    return passes


@pytest.mark.parametrize("options", [{"deepspeed": False}, {"zero_stage": 2}], ids=str)
def test_running_out_of_memory_halves_the_micro_batch_with_the_same_result(
    train, llava, samples, monkeypatch, options
):
    passes = run_out_of_memory(monkeypatch, beyond_rows=2, after_passes=1)
    settings = settings_of(llava, checkpoint_minutes=0, **options)
    assert_same(train(settings), settings, samples)
    assert passes[:6] == [5, 5, 3, 2, 2, 1]


@pytest.mark.parametrize(
    ("size", "said"), [(3, "lower train.micro_batch_size"), (None, r"1 row\(s\).*less, lower exp")]
)
def test_a_micro_batch_that_is_set_or_is_one_row_is_not_halved(
    train, llava, monkeypatch, size, said
):
    passes = run_out_of_memory(monkeypatch, beyond_rows=0)
    with pytest.raises(TrainingError, match=said):
        train(settings_of(llava, deepspeed=False, micro_batch_size=size))
    assert passes == ([3, 3] if size else [5, 3, 2, 1, 1])  # The last try checkpoints.


def watch_passes(monkeypatch):
    """Return a list that gets each pass's tokens, and whether it was checkpointed."""
    forward, passes = TrainableLora.forward, []

    def watched(self, rows):
        loss = forward(self, rows)
        tokens = len(rows) * max(len(row["ids"]) for row in rows)
        passes.append((tokens, self._layers.checkpointing))
        return loss

    monkeypatch.setattr(TrainableLora, "forward", watched)
    return passes


def test_the_estimate_splits_a_batch_and_checkpoints_only_what_cannot_be_split(
    train, llava, samples, monkeypatch
):
    passes = watch_passes(monkeypatch)
    train(settings_of(llava, deepspeed=False, epochs=1), name="roomy")
    assert [checkpointed for _, checkpointed in passes] == [False] * 3
    room = max(passes)[0] // 2
    monkeypatch.setattr(Footprint, "for_passes", lambda *_: PassMemory(room, 1, 0.1, 0))
    for options in ({}, {"micro_batch_size": 5}):
        passes.clear()
        settings = settings_of(llava, deepspeed=False, epochs=1, **options)
        assert_same(train(settings, name=str(len(options))), settings, samples)
        assert all(checkpointed == (tokens > room) for tokens, checkpointed in passes)
        assert any(checkpointed for _, checkpointed in passes) == bool(options)


@pytest.mark.parametrize("allowed", [None, False])
def test_a_pass_that_cannot_be_halved_is_checkpointed_unless_that_is_turned_off(
    train, llava, samples, monkeypatch, tmp_path, allowed
):
    forward = TrainableLora.forward

    def limited(self, rows):
        loss = forward(self, rows)
        if not self._layers.checkpointing:
            raise torch.OutOfMemoryError
        return loss

    monkeypatch.setattr(TrainableLora, "forward", limited)
    options = {"micro_batch_size": 5, "gradient_checkpointing": allowed, "epochs": 1}
    settings = settings_of(llava, deepspeed=False, **options)
    if allowed is False:
        with pytest.raises(TrainingError, match=r"set train\.gradient_checkpointing=true"):
            train(settings)
    else:
        assert_same(train(settings), settings, samples)
        assert fallbacks.taken(Location.of(tmp_path / "run")) == {"gradient_checkpointing": True}


def test_training_goes_on_uncompiled_when_the_compiler_fails(
    train, llava, samples, monkeypatch, tmp_path
):
    def broken(graph, inputs):
        raise FileNotFoundError("cc")

    compiled = torch.compile(lambda states: states + 1, backend=broken)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda states, **_: compiled(states))
    settings = settings_of(llava, deepspeed=False, epochs=1, compile=True)
    assert_same(train(settings), settings, samples)
    assert fallbacks.taken(Location.of(tmp_path / "run")) == {"compile": False}


def test_workers_that_used_up_their_restarts_in_halving_are_started_again(train, llava):
    class GivesUpOnce(InProcess):
        def train(self, plans, scratch, advance):
            self.train = super().train
            return [TrainingError(f"Training failed.\nA worker ran out of memory, {STARTS_AGAIN}.")]

    assert train(settings_of(llava, deepspeed=False, max_steps=1), executor=GivesUpOnce()).weights


class Interrupted(InProcess):
    def __init__(self, steps=3):
        super().__init__()
        self.steps = steps

    def train(self, plans, scratch, advance):
        steps = iter(range(self.steps))
        with suppress(StopIteration):
            super().train(plans, scratch, lambda _: next(steps))
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    "options",
    [
        {"deepspeed": False},
        {"zero_stage": 0},
        {"zero_stage": 2, "dtype": "bfloat16"},
        {"zero_stage": 3},
        {"deepspeed": False, "dtype": "float16", "bits": "8bit"},
        {"dtype": "float16", "bits": "4bit"},
    ],
    ids=str,
)
def test_an_interrupted_training_resumes_to_the_same_weights(train, llava, tmp_path, options):
    settings = settings_of(llava, dropout=0.1, checkpoint_minutes=0, **options)
    unbroken = train(settings, name="unbroken")
    with pytest.raises(KeyboardInterrupt):
        train(settings, executor=Interrupted())
    # Marking a saved loss shows that those steps are not taken again.
    losses = tmp_path / "run/losses.json"
    assert json.loads(losses.read_text()) == unbroken.losses[:4]
    losses.write_text(json.dumps([-1, *unbroken.losses[1:4]]))
    resumed = train(settings)
    assert (resumed.weights, resumed.losses) == (unbroken.weights, [-1, *unbroken.losses[1:]])


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_training_stops_when_validation_stalls_and_keeps_the_best_weights_across_a_break(
    train, llava, monkeypatch, zero_stage
):
    measure, curve = Validation._loss, [3, 1, 2, 1.5, 1.001]
    monkeypatch.setattr(
        Validation, "_loss", lambda self, *a: 0 * measure(self, *a) + curve[len(self.losses)]
    )
    options = {"schedule": "constant", "warmup": 0, "dropout": 0.1, "zero_stage": zero_stage}
    settings = settings_of(llava, epochs=30, checkpoint_minutes=0, **options)
    with pytest.raises(KeyboardInterrupt):
        train(settings, executor=Interrupted(24), held_out=[0, 1])
    stopped = train(settings, held_out=[0, 1])
    assert stopped.validation_losses == dict(zip(range(10, 60, 10), curve, strict=True))
    assert len(stopped.losses) == 50
    twenty = train(settings_of(llava, epochs=30, max_steps=20, **options), name="twenty")
    assert stopped.weights == twenty.weights


@pytest.mark.cluster
def test_a_killed_worker_resumes_to_the_same_weights(train, llava, tmp_path, ray_executor):
    settings = settings_of(llava, dropout=0.1, checkpoint_minutes=0, epochs=25)
    with ThreadPoolExecutor() as pool:
        killed = pool.submit(train, settings, executor=ray_executor)
        wait_until(lambda: (tmp_path / "run/losses.json").exists() or killed.done(), pause=0.01)
        max(workers_named("RayTrainWorker"), key=psutil.Process.create_time).kill()
        assert not (tmp_path / "run/result").exists()
        resumed = killed.result()
    unbroken = train(settings, name="unbroken")
    assert resumed.losses == unbroken.losses and resumed.weights == unbroken.weights
