from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis
from sklearn.linear_model import Ridge

from cfr_ray import SettingsError
from cfr_ray.config.plugins import ROUTERS
from cfr_ray.config.settings import RouterSettings
from cfr_ray.routing import ellipsoid
from cfr_ray.routing.familiarity import distance_quantiles
from cfr_ray.routing.moments import Moments, add_moments, dump_moments, load_moments, stack
from cfr_ray.routing.router import Router

WIDTH = 12


def draw(domain, rows, seed=0, width=WIDTH, spread=0.3):
    shape = np.random.default_rng(domain)
    centre, mixing = 3 * shape.normal(size=width), shape.normal(size=(width, 6))
    noise = np.random.default_rng([domain, seed])
    return centre + spread * (
        noise.normal(size=(rows, 6)) @ mixing.T + noise.normal(size=(rows, width))
    )


def moments_of(**views):
    return {
        view: replace(
            m := Moments.of(rows), quantiles=distance_quantiles(m, rows, np.arange(len(rows)))
        )
        for view, rows in views.items()
    }


def solve(domains, **settings):
    readers = {name: (lambda m=moments: m) for name, moments in domains.items()}
    solved = Router.solve(readers, RouterSettings(**settings))
    return Router.load(solved.dump(), solved.settings)


def experts(router, **features):
    return [route.expert for route in router.route(features)]


@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.floats(1e-3, 100))
def test_ridge_equals_scikit_learn_on_the_stacked_features(sizes, ridge):
    rows = [draw(domain, size) for domain, size in enumerate(sizes)]
    domains = {f"d{index}": {"prompt": Moments.of(each)} for index, each in enumerate(rows)}
    targets = np.eye(len(sizes))[np.repeat(range(len(sizes)), sizes)]
    expected = Ridge(ridge, fit_intercept=False, solver="svd").fit(np.vstack(rows), targets).coef_.T
    found = solve(domains, kind="ridge", ridge=ridge).arrays["weights"]
    np.testing.assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize("kind", ["ridge", "gaussian"])
def test_the_router_is_bit_identical_in_every_order(kind):
    domains = {
        name: moments_of(prompt=draw(n, 50), text=draw(n, 50, 1)) for n, name in enumerate("abcd")
    }
    digests = {solve(dict(order), kind=kind).sha256 for order in permutations(domains.items())}
    assert len(digests) == 1
    assert solve({**domains, "d": domains["a"]}, kind=kind).sha256 not in digests


@given(st.integers(1, 29))
def test_moments_add_up_and_survive_storage(cut):
    rows = draw(0, 30)
    parts = [{"text": Moments.of(part)} for part in (rows[:cut], rows[cut:])]
    moments = load_moments(dump_moments(add_moments(parts)))["text"]
    assert moments.count == 30
    np.testing.assert_allclose(moments.covariance, np.cov(rows.T, bias=True), atol=1e-10)


def test_rows_without_a_view_do_not_count_in_it():
    features = stack([{"text": np.ones(2), "image": np.ones(3)}, {"text": np.ones(2)}])
    assert [Moments.of(features[view]).count for view in ("text", "image")] == [2, 1]


def test_gaussian_costs_follow_scipys_mahalanobis_distance():
    rows = [draw(domain, 200) for domain in range(3)]
    router = solve({str(n): moments_of(image=each) for n, each in enumerate(rows)})
    own = [np.cov(each.T, bias=True) for each in rows]
    pooled = np.mean(own, 0)
    pooled += 0.5 * np.trace(pooled) / WIDTH * np.eye(WIDTH)
    point, expected = draw(1, 1, seed=5), []
    for each, covariance in zip(rows, own, strict=True):
        total = pooled + 0.3 * covariance
        distance = mahalanobis(point[0], each.mean(0), np.linalg.inv(total))
        expected.append(np.log1p(distance**2) + np.linalg.slogdet(total)[1] / WIDTH)
    np.testing.assert_allclose(
        router.costs({"image": point})[0], expected - min(expected), atol=5e-3
    )


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.3])
def test_the_share_of_own_rows_turned_away_is_the_rate_asked_for(rate):
    router = solve({str(n): moments_of(text=draw(n, 2000)) for n in range(3)}, reject_rate=rate)
    assert experts(router, text=draw(1, 4000, 9)).count(None) / 4000 == pytest.approx(rate, rel=0.3)
    assert set(experts(router, text=draw(7, 50))) == {None}


def test_rate_zero_turns_nothing_away_and_still_ranks_familiarity():
    router = solve({str(n): moments_of(text=draw(n, 200)) for n in range(3)}, reject_rate=0)
    known, strange = (router.route({"text": draw(n, 50, 9)}) for n in (1, 7))
    assert all(route.expert for route in strange)
    assert min(r.familiarity for r in known) > max(r.familiarity for r in strange)


def test_a_domain_too_small_to_calibrate_turns_nothing_away():
    assert experts(solve({"a": moments_of(text=draw(0, 1))}), text=draw(7, 2)) == ["a", "a"]


def test_wording_parts_domains_with_the_same_images_but_cannot_outvote_an_image():
    def domain(images, question):
        return moments_of(image=draw(images, 200, question), text=draw(question, 200, spread=0))

    router = solve({"a": domain(0, 10), "b": domain(0, 11), "c": domain(1, 12)}, reject_rate=0)
    for images, question, expected in [(0, 10, "a"), (0, 11, "b"), (1, 10, "c")]:
        found = experts(router, image=draw(images, 50, 99), text=draw(question, 50, spread=0))
        assert set(found) == {expected}


def test_image_and_text_domains_share_one_router():
    router = solve(
        {
            "seen": moments_of(image=draw(0, 99), text=draw(1, 99)),
            "read": moments_of(text=draw(2, 99)),
        },
        reject_rate=0,
    )
    rows = [{"text": draw(2, 1, 5)[0]}, {"text": draw(1, 1, 5)[0], "image": draw(0, 1, 5)[0]}]
    assert experts(router, **stack(rows)) == ["read", "seen"]


def test_only_close_calls_blend():
    domains = {"a": moments_of(prompt=np.eye(2)[:1]), "b": moments_of(prompt=np.eye(2)[1:])}
    router = solve(domains, kind="ridge", blend=0.3)
    close, clear = router.route({"prompt": np.array([[0.4, 0.6], [0.9, 0.1]])})
    assert list(close.shares.items()) == [("b", 0.6), ("a", 0.4)]
    assert clear.shares == {"a": 1.0}


def test_a_view_that_a_domain_lacks_is_refused():
    domains = {
        "seen": moments_of(image=draw(0, 9), text=draw(0, 9)),
        "read": moments_of(text=draw(1, 9)),
    }
    with pytest.raises(SettingsError, match="read has no image view"):
        solve(domains, kind="ridge", view="image")


def test_wide_features_are_reduced_and_still_routed(monkeypatch):
    monkeypatch.setattr("cfr_ray.routing.gaussian.MAX_WIDTH", 32)
    monkeypatch.setattr(ellipsoid, "_EXACT_UP_TO", 32)
    monkeypatch.setattr(ellipsoid, "RANK", 8)
    router = solve(
        {str(n): moments_of(text=draw(n, 200, width=200)) for n in range(3)}, reject_rate=0
    )
    assert max(array.size for array in router.arrays.values()) == 200 * 32
    assert set(experts(router, text=draw(2, 50, 9, width=200))) == {"2"}


@pytest.mark.parametrize("kind", ROUTERS.built_in)
def test_every_kind_reads_a_domain_twice_at_most_and_routes_a_batch_as_its_rows(kind):
    reads = Counter()

    def read(number):
        reads[number] += 1
        return moments_of(prompt=draw(number, 50), text=draw(number, 50), image=draw(number, 50))

    settings = RouterSettings(kind=kind, reject_rate=0)
    router = Router.solve({str(n): partial(read, n) for n in range(3)}, settings)
    assert len(reads) == 3 and max(reads.values()) <= 2
    rows = [
        dict.fromkeys(["prompt", "text", "image"][: 2 + n % 2], draw(n, 1, 9)[0]) for n in range(3)
    ]
    for number, (row, route) in enumerate(zip(rows, router.route(stack(rows)), strict=True)):
        (alone,) = router.route(stack([row]))
        assert route.expert == alone.expert == str(number)
        assert (route.scores, route.familiarity) == (
            pytest.approx(alone.scores),
            pytest.approx(alone.familiarity),
        )


def test_solves_that_share_a_memo_equal_those_that_do_not():
    domains = {name: moments_of(text=draw(n, 50)).copy for n, name in enumerate("abcd")}
    memo, rows = {}, {"text": draw(2, 9, 9)}
    for order in permutations(domains):
        shared, alone = (
            Router.solve(domains, RouterSettings(), order=order, memo=m) for m in (memo, None)
        )
        np.testing.assert_allclose(shared.costs(rows), alone.costs(rows), atol=1e-6)
    assert len(memo) < 24
