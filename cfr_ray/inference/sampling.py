"""What each answer's settings and earlier tokens do to its logits."""

import random
from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from cfr_ray.inference.runner import Sampling
from cfr_ray.inference.to_device import to_device


class SamplingState:
    """What one answer's next token depends on, beside its logits. It stays on the host."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], size: int) -> None:
        """`size` is the number of logits in a row."""
        self.sampling = sampling
        self.biases = dict(sampling.logit_bias)
        self.seen: set[int] = set()
        """The tokens that the repetition penalty applies to. As in vLLM, the prompt's count."""
        if sampling.repetition_penalty != 1:
            self.seen = {token for token in prompt if token < size}
        self.penalties: dict[int, float] = {}
        """By token, OpenAI's presence and frequency penalties together."""
        # Its own generator makes a seeded answer independent of the other rows in its batch.
        self._random = random.Random(None if sampling.seed is None else sampling.seed % 2**64)
        self.quantile = self._random.random()
        """The random number that picks the next token. A step that is retried uses the same."""

    @property
    def changes_logits(self) -> bool:
        return bool(self.biases or self.seen or self.penalties)

    def record(self, token: int) -> None:
        """Take note of the token that was chosen."""
        sampling = self.sampling
        if sampling.repetition_penalty != 1:
            self.seen.add(token)
        if sampling.presence_penalty or sampling.frequency_penalty:
            self.penalties.setdefault(token, sampling.presence_penalty)
            self.penalties[token] += sampling.frequency_penalty
        self.quantile = self._random.random()


def penalise(logits: Tensor, states: Sequence[SamplingState]) -> None:
    """Apply each row's biases and penalties in place. `logits` is [rows, vocabulary]."""
    flat, device = logits.view(-1), logits.device

    def places(tokens: Sequence[Collection[int]]) -> Tensor:
        starts = np.repeat(np.arange(len(tokens)) * logits.shape[1], [*map(len, tokens)])
        return to_device(starts + np.fromiter(chain(*tokens), np.int64), np.int64, device)

    def add(amounts: Sequence[dict[int, float]], sign: int) -> None:
        if any(amounts):
            values = [value for row in amounts for value in row.values()]
            flat.index_add_(0, places(amounts), to_device(values, np.float32, device), alpha=sign)

    add([state.biases for state in states], 1)
    if any(seen := [state.seen for state in states]):
        by_row = [state.sampling.repetition_penalty for state in states]
        factors = to_device(np.repeat(by_row, [*map(len, seen)]), np.float32, device)
        repeated = places(seen)
        own = flat.index_select(0, repeated)
        flat.index_copy_(0, repeated, torch.where(own > 0, own / factors, own * factors))
    add([state.penalties for state in states], -1)
