"""The least memory that some settings need, and which would need less. It imports no torch.

What refuses a run is a lower bound, so that nothing is refused which could have run.
`PassMemory` sizes a training's passes, so it is a likely figure instead.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import combinations
from typing import Any

from cfr_ray.config.settings import DType, Settings
from cfr_ray.errors import SettingsError

_QUANTISED_BYTES = {"8bit": 1.0, "4bit": 0.516}
"""For each weight. Four bits come with a scale for every 64 weights."""
_ADVISED_SHARE = 0.8
"""Where it can, advice leaves the rest of the memory for what a lower bound does not count."""
_MOST_ADVICE = 3
_USABLE_SHARE = 0.85
"""The rest is for the device's own state, for temporary tensors, and for gaps between tensors."""
_USABLE_SHARE_OF_FREE = 0.9
"""It is higher, so that an idle GPU's passes follow its size alone, and are the same each time."""
Changes = Mapping[str, Any]


@dataclass(frozen=True)
class TrainingLoad:
    """What is known of a domain's rows."""

    has_images: bool
    rows: int = 1
    shortest: int = 1
    """In tokens."""
    longest: int = 1


@dataclass(frozen=True)
class PassMemory:
    """The bytes that one forward and backward pass may use, and those that it is likely to."""

    room: float
    per_token: float
    per_checkpointed_token: float
    per_target: float
    """For the logits of a token that is learned."""

    def times(self, tokens: float, targets: float, *, checkpointing: bool = False) -> int:
        """How many times so many tokens fit."""
        each = self.per_checkpointed_token if checkpointing else self.per_token
        return max(0, int(self.room / (tokens * each + targets * self.per_target)))


@dataclass(frozen=True)
class Footprint:
    """A model's sizes, as counts of numbers, and the device that it would be on."""

    weights: int
    language_weights: int
    linear_weights: int
    """Of the language model's linear layers, which are quantised and get a LoRA."""
    projector_weights: int
    linear_inputs: int
    """Summed over those layers."""
    linear_outputs: int
    blocks: int
    width: int
    vocabulary: int
    on_gpu: bool
    capacity: int
    """All of the device's bytes, whether or not they are free now."""
    auto_for_answering: int
    """The bytes of a number, where the dtype is `auto`."""
    auto_for_training: int

    def to_answer(self, settings: Settings) -> float:
        """In bytes. The key-value cache is not counted, since it adapts to what is left."""
        return self._frozen(settings, _bytes(settings.backbone.dtype, self.auto_for_answering))

    def to_train(self, settings: Settings, load: TrainingLoad) -> float:
        """In bytes, on each worker."""
        train = settings.train
        # An unset micro-batch can fall to one row. A set one is at least half used.
        share = min(train.batch_size, load.rows) // train.workers
        rows = max(1, min(share, ((train.micro_batch_size or 1) + 1) // 2))
        tokens = max(rows * load.shortest, 0 if train.max_steps else load.longest)
        kept = float(self.linear_outputs)
        if train.gradient_checkpointing is not False:
            kept = self.blocks * self.width + kept / self.blocks
        size = _bytes(train.dtype, self.auto_for_training)
        return self._between_passes(settings, load.has_images) + tokens * kept * size

    def for_passes(
        self, settings: Settings, has_images: bool, free: float = math.inf
    ) -> PassMemory:
        """What a training worker has left for its activations, and what they take.

        `free` is the bytes that others, such as a server, leave before the model is loaded.
        """
        size = _bytes(settings.train.dtype, self.auto_for_training)
        share = (self.on_gpu and settings.cluster.gpus_per_worker) or 1
        usable = min(_USABLE_SHARE * share * self.capacity, _USABLE_SHARE_OF_FREE * free)
        # The backward pass needs the input of each LoRA, the outputs that attention and the
        # activation read, and about four float32 states a block for its norms.
        kept = size * (self.linear_inputs + 1.25 * self.linear_outputs)
        kept += 4 * 4 * self.blocks * self.width
        if settings.expert.dropout:
            kept += self.linear_inputs * (1 if self.on_gpu else size)  # Its masks.
        return PassMemory(
            room=usable - self._between_passes(settings, has_images),
            per_token=kept,
            # Each block's input, and one block's activations with their gradients.
            per_checkpointed_token=size * self.blocks * self.width + 2 * kept / self.blocks,
            per_target=3 * 4 * self.vocabulary,  # Logits, their logarithms and their gradient.
        )

    def require_room(self, settings: Settings, training: TrainingLoad | None = None) -> None:
        """Refuse what cannot fit. Training also answers, to encode and score its rows."""

        def need(settings: Settings) -> float:
            trains = self.to_train(settings, training) if training else 0
            return max(self.to_answer(settings), trains)

        if (needed := need(settings)) <= self.capacity:
            return
        verb = "train" if training else "load"
        lines = [
            f"{settings.backbone.model} needs at least {_gb(needed)} to {verb} with these "
            f"settings, and {'the GPU' if self.on_gpu else 'the machine'} has {_gb(self.capacity)}."
        ]
        advice = self._advice(settings, need, _ADVISED_SHARE) or self._advice(settings, need, 1)
        if advice:
            lines.append("By the same estimate, any one of these lines would fit:")
            for changes in advice:
                flags = " ".join(f"--set {key}={str(to).lower()}" for key, to in changes.items())
                lines.append(f"  {flags} (at least {_gb(need(_changed(settings, changes)))})")
        else:
            lines.append("No setting saves enough. Choose a smaller backbone.model.")
        if not advice or any(key.startswith("backbone.") for each in advice for key in each):
            lines.append("An agent keeps its backbone.* settings, so those need a new agent.")
        raise SettingsError("\n".join(lines))

    def _between_passes(self, settings: Settings, has_images: bool) -> float:
        """The bytes of a worker's weights, gradients and optimiser."""
        train, expert = settings.train, settings.expert
        size = _bytes(train.dtype, self.auto_for_training)
        stage = train.zero_stage if train.deepspeed is not False else 0
        frozen = self._frozen(settings, size)
        if stage == 3:
            frozen -= self.language_weights * size * (1 - 1 / train.workers)

        trained = expert.rank * (self.linear_inputs + self.linear_outputs)
        if has_images and expert.projector is True and expert.scope == "all":
            trained += self.projector_weights
        # Each has a float32 value and a gradient, and AdamW adds two float32 moments.
        state = (4 + size + 8 * (train.optimizer == "adamw")) / (train.workers if stage else 1)
        return frozen + trained * state

    def _frozen(self, settings: Settings, size: int) -> float:
        each = _QUANTISED_BYTES.get(settings.backbone.quantize or "", size)
        return (self.weights - self.linear_weights) * size + self.linear_weights * each

    def _advice(
        self, settings: Settings, need: Callable[[Settings], float], share: float
    ) -> list[Changes]:
        """The smallest sets of changes that fit in this share of the memory."""
        savings, found = list(self._savings(settings)), list[Changes]()
        for count in range(1, len(savings) + 1):
            for chosen in combinations(savings, count):
                changes = {key: value for each in chosen for key, value in each.items()}
                changed = _changed(settings, changes)
                if (
                    not any(earlier.items() <= changes.items() for earlier in found)
                    and not changed.shards_quantised_weights
                    and need(changed) <= share * self.capacity
                ):
                    found.append(changes)
        return found[:_MOST_ADVICE]

    def _savings(self, settings: Settings) -> Iterator[Changes]:
        """Those that leave the result as it is come first."""
        train = settings.train
        yield {"train.gradient_checkpointing": True}
        yield {"train.micro_batch_size": 1}
        if train.workers > 1 and train.deepspeed is not False and find_spec("deepspeed"):
            yield {"train.zero_stage": 3}
        for key, auto in (("train", self.auto_for_training), ("backbone", self.auto_for_answering)):
            if auto == 2:
                yield {f"{key}.dtype": "auto"}
            elif not self.on_gpu:  # On a GPU, auto is float32 only where float16 overflows.
                yield {f"{key}.dtype": "bfloat16"}
        unsharded = {"train.zero_stage": 2} if train.zero_stage == 3 else {}
        for bits in _QUANTISED_BYTES:
            yield {"backbone.quantize": bits} | unsharded


def _bytes(setting: DType, auto: int) -> int:
    return {"auto": auto, "float32": 4}.get(setting, 2)


def _changed(settings: Settings, changes: Changes) -> Settings:
    for key, value in changes.items():
        name, _, field = key.partition(".")
        section = getattr(settings, name).model_copy(update={field: value})
        settings = settings.model_copy(update={name: section})
    return settings


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
