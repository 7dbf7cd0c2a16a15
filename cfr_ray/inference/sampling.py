"""One answer's tokens: how the next is drawn, and when the text is over."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cfr_ray.inference.runner import Generation

if TYPE_CHECKING:
    from cfr_ray.models.prompts import Prompter


class TokenSequence:
    def __init__(self, generation: Generation, prompter: Prompter, max_tokens: int) -> None:
        self.generation, self._prompter = generation, prompter
        self.ids: list[int] = []
        sampling = generation.sampling
        room = prompter.limit - generation.row.length
        self._budget = min(sampling.max_tokens or max_tokens, room)
        choices = [expert.choices for expert, _ in generation.mix]
        is_closed = choices and all(choices)
        self._allowed = prompter.token_tree(sum(choices, ())) if is_closed else {}
        """The tokens that may come next, each with those after it. Empty allows any."""
        # Its own generator makes a seeded answer independent of the other rows in its batch.
        self._random = torch.Generator()
        if sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(sampling.seed % 2**63)

    def extend(self, logits: Tensor, likeliest: int) -> None:
        generation = self.generation
        if allowed := list(self._allowed):
            own = logits[allowed]
            token = allowed[
                self._draw(own) if generation.sampling.temperature else int(own.argmax())
            ]
            self._allowed = self._allowed[token]
        else:
            token = self._draw(logits) if generation.sampling.temperature else likeliest
        generation.log_chance += float(logits[token] - logits.logsumexp(0))
        self.ids.append(token)
        generation.tokens = len(self.ids)
        ended = token in self._prompter.stop_ids and not generation.sampling.ignore_eos
        text = self._prompter.decode(self.ids[:-1] if ended else self.ids).lstrip()
        stops = generation.sampling.stop
        if cuts := [at for stop in stops if (at := text.find(stop)) >= 0]:
            generation.text, generation.finish_reason = text[: min(cuts)], "stop"
        elif ended or len(self.ids) >= self._budget:
            generation.text, generation.finish_reason = text, "stop" if ended else "length"
        else:
            generation.text = _settled(text, stops)

    def _draw(self, logits: Tensor) -> int:
        sampling = self.generation.sampling
        shifted = (logits - logits.max()).cpu().double().nan_to_num()
        chances = (shifted / sampling.temperature).softmax(0)
        if sampling.top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances[order[1:][ranked.cumsum(0)[:-1] >= sampling.top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._random))


def _settled(text: str, stops: tuple[str, ...]) -> str:
    """Hold back half a character, and an ending that may grow into a stop string."""
    text = text.rstrip("\ufffd")
    held = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return text[: len(text) - max(held, default=0)]
