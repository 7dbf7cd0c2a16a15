import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import mutual_info_score
from torch.distributions import MultivariateNormal, kl_divergence

from cfr_ray.methods.lear.losses import gaussian_kl, hsic, mutual_information


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def descend(loss, start, steps=200, rate=0.05):
    value = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([value], rate)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(value).backward()
        optimizer.step()
    return value.detach()


def test_mutual_information_of_sure_predictions_equals_scikit_learns():
    first = noise(64, 4).argmax(1)
    second = torch.where(noise(64, seed=1) > 0, first, noise(64, 4, seed=2).argmax(1))
    found = mutual_information(*(50.0 * torch.eye(4)[labels] for labels in (first, second)))
    assert float(found) == pytest.approx(mutual_info_score(first, second), abs=1e-5)


def test_raising_mutual_information_restores_the_frozen_predictions():
    frozen = 4 * torch.eye(3).repeat(10, 1)
    drifted = frozen / 4 + noise(30, 3)
    assert (drifted.argmax(1) != frozen.argmax(1)).any()
    restored = descend(lambda logits: -mutual_information(logits, frozen), drifted)
    assert (restored.argmax(1) == frozen.argmax(1)).all()


def test_kl_equals_torchs_between_the_fitted_gaussians():
    new, frozen = 2 * noise(32, 5) + 1, noise(32, 5, seed=1)
    fitted = [
        MultivariateNormal(x.mean(0), torch.diag(x.var(0, correction=0) + 1e-3))
        for x in (new, frozen)
    ]
    assert float(gaussian_kl(new, frozen)) == pytest.approx(float(kl_divergence(*fitted)), rel=1e-4)


def test_lowering_kl_restores_the_frozen_mean_and_spread():
    frozen = noise(32, 5, seed=1)
    restored = descend(lambda features: gaussian_kl(features, frozen), 2 * noise(32, 5) + 1)
    torch.testing.assert_close(
        torch.std_mean(restored, 0), torch.std_mean(frozen, 0), atol=0.02, rtol=0
    )


def test_hsic_equals_the_posters_three_expectations():
    first, second = noise(16, 4), noise(16, 4) ** 2
    distances = [squareform(pdist(x.numpy(), "sqeuclidean")) for x in (first, second)]
    k, m = (np.exp(-d / d.mean()) for d in distances)
    expected = (k * m).mean() + k.mean() * m.mean() - 2 * (k.mean(1) * m.mean(1)).mean()
    assert float(hsic(first, second)) == pytest.approx(expected, rel=1e-4)


def test_lowering_hsic_decorrelates_the_branches():
    first = noise(64, 1)
    second = first + noise(64, 1, seed=1) / 2

    def correlation(other):
        return abs(np.corrcoef(first[:, 0], other[:, 0])[0, 1])

    assert correlation(descend(lambda x: hsic(first, x), second)) < 0.3 < 0.8 < correlation(second)


@pytest.mark.parametrize("loss", [mutual_information, gaussian_kl, hsic])
@pytest.mark.parametrize("rows", [1, 2, 32])
@pytest.mark.parametrize("scale", [0, 1, 100])
def test_losses_and_gradients_are_finite_at_768_features(loss, rows, scale):
    features = (scale * noise(rows, 768)).bfloat16().requires_grad_()
    value = loss(features, scale * noise(rows, 768, seed=1))
    value.backward()
    assert value.isfinite() and features.grad.isfinite().all()
