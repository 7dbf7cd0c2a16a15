"""Multinomial logistic regression, solved to start a classifier."""

import torch
from torch import Tensor


def fit_probe(
    features: Tensor, classes: Tensor, logits: Tensor, decay: float, *, centre: bool
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that best correct `logits` [rows, classes], under an L2 penalty.

    Without `centre` the bias stays 0, so that a class which these rows lack is not ruled out.
    """
    mean = features.mean(0) * centre
    weight = features.new_zeros(logits.shape[1], features.shape[1]).requires_grad_()
    bias = features.new_zeros(logits.shape[1]).requires_grad_()
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=60, line_search_fn="strong_wolfe")
    centred = features - mean

    def objective() -> Tensor:
        optimizer.zero_grad()
        corrected = logits + centred @ weight.T + bias * centre
        loss = torch.nn.functional.cross_entropy(corrected, classes) + decay * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    return weight.detach(), (bias - weight @ mean).detach()
