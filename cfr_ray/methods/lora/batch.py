"""The answers in progress. A step extends each by a token, and reads chunks of new prompts."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cfr_ray.data.encoded import Encoded
from cfr_ray.inference.batch_sampler import BatchSampler
from cfr_ray.inference.isolation import isolating
from cfr_ray.inference.kv_cache import KvCache, Past
from cfr_ray.inference.pages import PAGE, CachedRow, Chunk, pages_for
from cfr_ray.inference.runner import Generation
from cfr_ray.inference.sequence import TokenSequence
from cfr_ray.methods.lora.experts import Experts, Span
from cfr_ray.methods.lora.fixed_step import DecodingRow, FixedStep, token_inputs
from cfr_ray.methods.lora.seen_images import SeenImages
from cfr_ray.models.language_model import Inputs, LanguageModel, tokens_ahead


@dataclass(eq=False)
class _Answer:
    sequence: TokenSequence
    cached: CachedRow
    reserved: int
    """Pages."""
    inputs: Inputs | None = None
    """Of its prompt, while that is being read."""
    shift: int = 0
    """A new token's position, less its place in the row. Some images take fewer positions."""

    @property
    def generation(self) -> Generation:
        return self.sequence.generation

    @property
    def unread(self) -> int:
        """Of its prompt."""
        return max(0, self.generation.row.length - self.cached.read)

    @property
    def decoding(self) -> DecodingRow:
        """What the next pass reads, once its prompt is read."""
        position = self.cached.read + self.shift
        return DecodingRow(self.sequence.ids[-1], position, self.cached, self.generation.mix)


_Work = tuple[_Answer, int]
"""An answer, and how many of its tokens a pass reads."""


class Batch:
    def __init__(
        self,
        model: LanguageModel,
        experts: Experts,
        images: SeenImages,
        cache: KvCache,
        fixed: FixedStep | None,
    ) -> None:
        self._model, self._experts, self._images, self.cache = model, experts, images, cache
        self.fixed = fixed
        self._answers: list[_Answer] = []
        self._sampler = BatchSampler()
        self._shortest_first = False

    def admit(self, sequence: TokenSequence) -> bool:
        """It gets room for its longest answer, so that none ever has to give way."""
        row, mix = sequence.generation.row, sequence.generation.mix
        if (needed := pages_for(row.length + sequence.budget)) > self._unreserved:
            return False
        labels = self._labels(row)
        # What an activated LoRA leaves alone is the same for all experts and the plain backbone.
        for expert, share in mix:
            start = max(0, row.length - (self._experts.load(expert).reach or row.length))
            labels[start] = (labels[start], expert.checksum, share)
        self._answers.append(_Answer(sequence, CachedRow(labels), needed))
        return True

    def offer(self, row: Encoded, past: Past) -> None:
        """Keep what the plain backbone made of a prompt, if there is room."""
        if pages_for(row.length) <= self._unreserved:
            self.cache.offer(CachedRow(self._labels(row)), past)

    def keep(self, generations: Sequence[Generation]) -> None:
        wanted = set(generations)
        for answer in self._answers:
            if answer.generation not in wanted:
                self.cache.pages.release(answer.cached.pages)
                answer.generation.state = None
        self._answers = [answer for answer in self._answers if answer.generation in wanted]

    def step(self, tokens: int) -> int:
        running = [answer for answer in self._answers if not answer.unread]
        running.sort(key=lambda answer: -answer.cached.read)
        chunks, cost = self._next_chunks(tokens)
        failures = isolating(self._embed_prompts, [w for w in chunks if w[0].inputs is None])
        work = [(answer, 1) for answer in running] + [w for w in chunks if w[0].inputs is not None]
        for (answer, _), error in failures + isolating(self._read, work):
            answer.generation.error = error
        return cost

    @property
    def _unreserved(self) -> int:
        return self.cache.pages.count - sum(answer.reserved for answer in self._answers)

    def _labels(self, row: Encoded) -> list[Hashable]:
        """Its ids, where the first token of an image also tells which image it is."""
        labels: list[Hashable] = row.tensors["ids"].tolist()
        places = [at for at, token in enumerate(labels) if token == self._model.image_token_id]
        images = row.images or [(os.urandom(16), len(places))] * bool(places)
        for digest, count in images:
            labels[places[0]], places = digest, places[count:]
        if row.cache_salt:  # A page's key covers all earlier labels, so this sets every page apart.
            labels[0] = (labels[0], row.cache_salt)
        return labels

    def _next_chunks(self, tokens: int) -> tuple[list[_Work], int]:
        """Steps take the oldest and the shortest prompts in turn, so neither kind waits long."""
        prompts = [answer for answer in self._answers if answer.unread]
        self._shortest_first ^= tokens > 0
        if self._shortest_first:
            prompts.sort(key=lambda answer: answer.unread)
        chunks, cost, being_read = list[_Work](), 0, set[bytes]()
        for answer in prompts:
            if cost >= tokens:
                break
            cached = answer.cached
            answer.generation.cached_tokens += self.cache.pages.skip_known(cached)
            if answer.unread > PAGE:
                if (key := cached.key(cached.read // PAGE)) in being_read:
                    continue  # The next step finds this page filled.
                being_read.add(key)
            size = min(answer.unread, tokens - cost)
            if size < answer.unread:  # Only from a page's end can it skip pages that others fill.
                size = (cached.read + size) // PAGE * PAGE - cached.read if size > PAGE else size
            row = answer.generation.row
            if self._model.family.attends_within_images:  # Then a chunk cannot end within one.
                is_image = row.tensors["ids"] == self._model.image_token_id
                size += tokens_ahead(is_image)[cached.read + size - 1]
            chunks.append((answer, size))
            cost += size + (self._images.cost(row) if row.unseen and self._shows(answer) else 0)
        return chunks, cost

    def _shows(self, answer: _Answer) -> bool:
        """Whether the unread part of its prompt has an image, or positions that depend on one."""
        start = answer.cached.read if self._model.family.position_axes == 1 else 0
        ids = answer.generation.row.tensors["ids"][start:]
        return bool((ids == self._model.image_token_id).any())

    def _embed_prompts(self, work: Sequence[_Work]) -> None:
        answers = {answer: self._shows(answer) for answer, _ in work}
        self._images.complete([each.generation.row for each, shows in answers.items() if shows])
        for answer, shows in answers.items():
            row, mix = answer.generation.row, answer.generation.mix
            tensors = row.tensors if shows else {"ids": row.tensors["ids"]}
            answer.inputs = self._model.inputs([tensors], self._experts.projector(mix))
            if answer.inputs.positions is not None:
                answer.shift = int(answer.inputs.positions.max()) + 1 - row.length
            row.unseen = {}

    def _read(self, work: Sequence[_Work]) -> None:
        chunks = [Chunk(answer.cached, tokens) for answer, tokens in work]
        ends = [answer for answer, tokens in work if tokens >= answer.unread]
        if self.fixed and not any(answer.unread for answer, _ in work):
            plain = partial(self._plain_pass, work, chunks, in_place=False)
            hidden = self.fixed.hidden([answer.decoding for answer in ends], plain)
        else:
            in_place = self.fixed is not None and self.fixed.is_trusted
            hidden = self._plain_pass(work, chunks, in_place=in_place)
        logits = self._model.logits(hidden) if ends else hidden
        self._sampler.extend([answer.sequence for answer in ends], logits)
        self.cache.commit(chunks)
        for answer in ends:
            answer.inputs = None
            if answer.generation.error is None:
                answer.cached.labels.append(answer.sequence.ids[-1])

    def _plain_pass(self, work: Sequence[_Work], chunks: list[Chunk], *, in_place: bool) -> Tensor:
        """Return the hidden state of the last token of each row whose prompt is then read."""
        parts = [self._last_tokens([answer.decoding for answer, _ in work if not answer.unread])]
        spans, ends, position = list[Span](), list[int](), 0
        for answer, tokens in work:
            if answer.inputs is not None:
                parts.append(answer.inputs[:, answer.cached.read : answer.cached.read + tokens])
            spans.append(Span(answer.generation.mix, tokens, answer.unread))
            position += tokens
            if tokens >= answer.unread:
                ends.append(position - 1)
        with self._experts.applied(spans):
            hidden = self.cache.hidden(Inputs.end_to_end(parts), chunks, in_place=in_place)
        return hidden[ends]

    def _last_tokens(self, rows: Sequence[DecodingRow]) -> Inputs:
        numbers = [[row.token for row in rows], [row.position for row in rows]]
        device = self._model.decoder.get_input_embeddings().weight.device
        return token_inputs(self._model, *torch.tensor(numbers, dtype=torch.long, device=device))
