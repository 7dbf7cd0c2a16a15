"""LEAR's three regularisers. Each takes one batch, of any size, and computes in float32."""

import torch
from torch import Tensor

_VARIANCE_FLOOR = 1e-3
_TINY = 1e-12


def mutual_information(logits: Tensor, frozen_logits: Tensor) -> Tensor:
    """I(Y; Ŷ) of two predictions [rows, classes], from their joint distribution over the batch.

    MIBPA maximises it. The poster says to minimise it, which would erase the old predictions.
    """
    joint = logits.float().softmax(1).T @ frozen_logits.float().softmax(1) / len(logits)
    independent = joint.sum(1, keepdim=True) * joint.sum(0, keepdim=True)
    return (joint * ((joint + _TINY).log() - (independent + _TINY).log())).sum()


def gaussian_kl(features: Tensor, frozen: Tensor) -> Tensor:
    """KL(N(features) ‖ N(frozen)) of two batches [rows, width], for KLDBFA.

    The covariances are diagonal, since a batch cannot give a full-rank one. One row has no
    spread at all, so it counts for nothing.
    """
    variance, mean = torch.var_mean(features.float(), 0, correction=0)
    frozen_variance, frozen_mean = torch.var_mean(frozen.float(), 0, correction=0)
    variance, frozen_variance = variance + _VARIANCE_FLOOR, frozen_variance + _VARIANCE_FLOOR
    ratio = variance / frozen_variance
    divergence = (ratio - ratio.log() - 1 + (mean - frozen_mean) ** 2 / frozen_variance).sum() / 2
    return divergence * (len(features) > 1)


def hsic(first: Tensor, second: Tensor) -> Tensor:
    """tr(KHLH) / n² with Gaussian kernels: the dependence of two batches. HSICBCO minimises it."""
    return (_centred_kernel(first) * _centred_kernel(second)).mean()


def _centred_kernel(features: Tensor) -> Tensor:
    """The bandwidth is the mean squared distance, so shrinking the features gains nothing."""
    features = features.float()
    distances = (features[:, None] - features[None]).square().sum(2)
    kernel = (-distances / (distances.mean() + _TINY)).exp()
    return kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()
