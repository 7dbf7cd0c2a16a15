"""From a step's logits to the next token of every answer, with one read by the host."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfr_ray.inference.drawing import draw, draw_top_k, draw_top_p
from cfr_ray.inference.grammar import allowed_tokens, apply_masks
from cfr_ray.inference.sampling import SamplingState, penalise
from cfr_ray.inference.sequence import TokenSequence
from cfr_ray.inference.to_device import to_device

_Choose = Callable[[Tensor, Sequence[SamplingState]], Tensor]


class Row(NamedTuple):
    state: SamplingState
    mask: np.ndarray | None = None
    """Of the tokens that may come next, if not all may."""


class BatchSampler:
    def extend(self, sequences: Sequence[TokenSequence], logits: Tensor) -> None:
        """Add a token to each sequence, from its row of `logits`, which is [rows, vocabulary].

        A sequence that fails, as a rule in its grammar, has the error in its generation.
        All else is queued before the one read, so a GPU works while the masks are made.
        """
        if not sequences:
            return
        logits = logits.float()
        choose = choose_row_by_row if logits.device.type == "cpu" else choose_together
        tokens = choose(logits, [_row_of(sequence, logits.shape[1]) for sequence in sequences])
        counts = [
            min(each.generation.sampling.logprobs or 0, logits.shape[1]) for each in sequences
        ]
        for sequence, choice in zip(sequences, _read(logits, tokens, counts), strict=True):
            try:
                if sequence.generation.error is None:
                    sequence.extend(*choice)
            except Exception as error:
                sequence.generation.error = error


def choose_together(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """Return each row's next token, on the device. Rows that need the same work share it."""
    tokens = logits.argmax(1)
    groups = defaultdict[tuple[_Choose, bool], list[int]](list)
    for number, row in enumerate(rows):
        if not _is_plain(row):
            groups[_method(row.state), row.mask is not None].append(number)
    for (choose, is_masked), numbers in groups.items():
        places = to_device(numbers, np.int64, logits.device)
        states = [rows[number].state for number in numbers]
        scores = logits.index_select(0, places)
        penalise(scores, states)
        scores.nan_to_num_()  # Whatever the model gives, the token is one that the mask allows.
        if is_masked:
            apply_masks(scores, [mask for n in numbers if (mask := rows[n].mask) is not None])
        tokens.index_copy_(0, places, choose(scores, states))
    return tokens


def choose_row_by_row(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """Return the same tokens as `choose_together`, in the way that is faster on a CPU.

    One row fits a core's cache, and the tokens that its mask forbids cost nothing.
    """
    tokens = []
    for scores, row in zip(logits.split(1), rows, strict=True):
        if _is_plain(row):
            tokens.append(scores.argmax(1))
            continue
        choose, states = _method(row.state), [row.state]
        penalise(scores := scores.clone(), states)
        if row.mask is None:
            tokens.append(choose(scores.nan_to_num_(), states))
        else:
            allowed = allowed_tokens(row.mask)
            place = choose(scores[0].index_select(0, allowed)[None].nan_to_num_(), states)
            tokens.append(allowed[place])
    return torch.cat(tokens)


def _row_of(sequence: TokenSequence, size: int) -> Row:
    try:
        return Row(sequence.sampling_state, sequence.mask(size))
    except Exception as error:
        sequence.generation.error = error
        return Row(sequence.sampling_state)


def _is_plain(row: Row) -> bool:
    """Whether it takes the model's likeliest token."""
    return row.mask is None and not (row.state.sampling.temperature or row.state.changes_logits)


def _method(state: SamplingState) -> _Choose:
    if not state.sampling.temperature:
        return _likeliest
    if state.sampling.top_k:
        return draw_top_k
    return draw_top_p if state.sampling.top_p < 1 else draw


def _likeliest(logits: Tensor, _: Sequence[SamplingState]) -> Tensor:
    return logits.argmax(1)


def _read(
    logits: Tensor, tokens: Tensor, counts: Sequence[int]
) -> list[tuple[int, float, list[tuple[int, float]]]]:
    """Bring to the host each row's token, its log-probability, and `counts` of its rivals."""
    logprobs, rows = logits.log_softmax(1), len(logits)
    ids, values = tokens, logprobs.gather(1, tokens[:, None])[:, 0]
    if asking := [row for row, count in enumerate(counts) if count]:
        top = logprobs.index_select(0, to_device(asking, np.int64, logits.device)).topk(max(counts))
        ids, values = (
            torch.cat([ids, top.indices.flatten()]),
            torch.cat([values, top.values.flatten()]),
        )
    found_ids, found_values = torch.stack([ids.double(), values.double()]).tolist()
    pairs = zip(map(int, found_ids[rows:]), found_values[rows:], strict=True)
    rivals = [[*islice(pairs, max(counts))][:count] if count else [] for count in counts]
    return [*zip(map(int, found_ids[:rows]), found_values[:rows], rivals, strict=True)]
