"""Drawing a token at random from each row of logits, without a read by the host.

Probabilities are held as integers. Their sums are then exact, so a row's token does not depend on
the order in which a device adds them, which changes with the size of the batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cfr_ray.inference.sampling import SamplingState
from cfr_ray.inference.to_device import to_device

_LIKELIEST_WEIGHT = 2.0**40
"""The integer that stands for the probability of a row's likeliest token."""
_NEVER = -30.0
"""A scaled logit whose weight rounds to 0. Lower ones would only make `exp` slow on a CPU."""
_COLDEST = 1e-30
"""A lower temperature could round to 0 in float32."""


def draw(logits: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """Return a token for each row, by its temperature and `min_p`. It overwrites `logits`."""
    sums = _weights(logits.sub_(logits.amax(1, keepdim=True)), states).cumsum_(1)
    return _pick(sums, sums[:, -1:], states)[:, 0]


def draw_top_k(logits: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """Return a token for each row, from those that its `min_p`, `top_k` and `top_p` leave."""
    top_k = [min(state.sampling.top_k, logits.shape[1]) for state in states]
    ranked = _largest(logits, max(top_k))
    sums = _weights(ranked - ranked[:, :1], states).cumsum_(1)
    total = sums.gather(1, to_device([[k - 1] for k in top_k], np.int64, logits.device))
    return _token_at(_pick_in_nucleus(sums, total, states), ranked, logits)


def draw_top_p(logits: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """Return a token for each row, from those that its `min_p` and `top_p` leave."""
    weights = _weights(logits - logits.amax(1, keepdim=True), states)
    total, count = weights.sum(1, keepdim=True), logits.shape[1]
    if logits.device.type == "cpu":
        # All tokens under this weight hold less than 1 - top_p together, so they need no sorting.
        least = (1 - max(state.sampling.top_p for state in states)) * total.numpy() / count
        count = (weights.numpy() >= least.astype(np.int64)).sum(1).max()
    ranked = _largest(logits, count)
    sums = _weights(ranked - ranked[:, :1], states).cumsum_(1)
    return _token_at(_pick_in_nucleus(sums, total, states), ranked, logits)


def _largest(logits: Tensor, count: int) -> Tensor:
    """Return each row's `count` largest logits, in falling order."""
    if logits.device.type == "cpu":  # NumPy sorts bare values many times as fast as torch does.
        return -torch.from_numpy(np.sort(-np.partition(logits.numpy(), -count)[:, -count:]))
    if count < logits.shape[1]:
        return logits.topk(count).values
    return logits.sort(descending=True).values


def _weights(shifted: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """Return each token's integer weight. It overwrites `shifted`, whose rows' largest is 0."""
    values = [(max(each.sampling.temperature, _COLDEST), each.sampling.min_p) for each in states]
    temperature, min_p = to_device(values, np.float32, shifted.device).split(1, dim=1)
    weights = shifted.div_(temperature).clamp_(min=_NEVER).exp_()
    if any(state.sampling.min_p for state in states):
        weights.masked_fill_(weights < min_p, 0)
    return weights.mul_(_LIKELIEST_WEIGHT).long()


def _pick_in_nucleus(sums: Tensor, total: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """Return a rank for each row, among the first that hold its `top_p` of `total`."""
    top_p = to_device([[state.sampling.top_p] for state in states], np.float64, sums.device)
    wanted = (total * top_p).ceil().long().minimum(total).minimum(sums[:, -1:])
    return _pick(sums, sums.gather(1, torch.searchsorted(sums, wanted)), states)


def _token_at(rank: Tensor, ranked: Tensor, logits: Tensor) -> Tensor:
    """Return the token that has this rank in each row. Equal logits rank by their tokens' ids."""
    logit = ranked.gather(1, rank)
    equals_before = rank - torch.searchsorted(-ranked, -logit)
    equals = (logits == logit).cumsum(1, dtype=torch.int32)
    return torch.searchsorted(equals, equals_before.int(), right=True)[:, 0]


def _pick(sums: Tensor, total: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """Return the place in each row at which the sums pass its random share of `total`."""
    quantiles = to_device([[state.quantile] for state in states], np.float64, sums.device)
    return torch.searchsorted(sums, (total * quantiles).long().minimum(total - 1), right=True)
