import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from cfr_ray.data.sample import Sample, Turn
from cfr_ray.heads import head
from cfr_ray.heads.calibration import Calibration
from cfr_ray.heads.head import HeadMoments
from cfr_ray.heads.training_labels import TrainingLabels

NAMES = ("a", "b", "c")


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    labels = np.arange(count) % 4 - 1  # Every fourth answer is too rare for a sum.
    return random.normal(size=(count, 6)) * range(1, 7) + labels[:, None], labels


def test_a_head_is_scikit_learns_ridge_on_standardised_features():
    features, labels = rows(80)
    solved = HeadMoments.of({"text": features}, NAMES, labels).solve()
    scale = np.sqrt(features.var(0) + head._FLOOR * features.var(0).mean())
    plain = Ridge(head._PENALTY * 80).fit(features / scale, labels[:, None] == range(3))
    expected = plain.predict((new := rows(20, 1)[0]) / scale)
    chosen, leads = solved.predict({"text": new})
    assert chosen.tolist() == expected.argmax(1).tolist()
    np.testing.assert_allclose(leads, np.diff(np.sort(expected))[:, -1], atol=1e-8)


@given(st.integers(4, 76))
def test_extending_stored_moments_equals_learning_at_once(cut):
    features, labels = rows(80)
    features[:cut, 4:] = 0  # The first rows have no image.
    first = HeadMoments.of({"text": features[:cut, :4]}, NAMES, labels[:cut])
    later = {"text": features[cut:, :4], "detail": features[cut:, 4:]}
    both = HeadMoments.load(first.dump()) + HeadMoments.of(later, ("a", "b", "c"), labels[cut:])
    at_once = HeadMoments.of({"text": features}, NAMES, labels)
    np.testing.assert_allclose(both.solve().weights, at_once.solve().weights, atol=1e-9)


def answer_set(answers):
    samples = [Sample((Turn.of("user", ["?"]),), answers=(answer,)) for answer in answers]
    return TrainingLabels.of(samples, len(samples))


@pytest.mark.parametrize(
    ("answers", "closed", "suits_a_head"),
    [
        (["lost_card", "speed limit 50"] * 10, True, True),
        (["A", "B", "C", "D"] * 3, True, False),
        (["yes", "no"] * 10 + ["left", "axial", "liver"], False, True),
        (["1", "2", "3"] * 10, False, False),
        (["$1.50", "none"] * 10, False, False),
        (['{"a": 1}', '{"a": 2}'] * 10, False, False),
        (["Please restart the router now.", "Call us on Monday to fix it."] * 10, False, False),
        ([f"word{n}" for n in range(30)], False, False),
        (["yes"] * 20, False, False),
    ],
)
def test_closed_sets_are_detected_cautiously(answers, closed, suits_a_head):
    found = answer_set(answers)
    assert (found.is_closed, found.suits_a_head()) == (closed, suits_a_head)


def test_an_answer_takes_its_commonest_spelling_and_a_rare_one_gets_no_sum():
    found = answer_set(["Yes"] * 3 + ["yes"] * 2 + ["no"] * 4)
    assert [found.names[at] for at in found.with_sums()] == ["Yes"]


def test_calibration_finds_the_true_chances():
    random = np.random.default_rng(0)
    evidence = random.uniform(0, 1, 5000)
    fitted = Calibration.fit(evidence, random.random(5000) < 1 / (1 + np.exp(1 - 5 * evidence)))
    assert fitted == pytest.approx((5, -1), rel=0.15)
    assert Calibration.fit(evidence[:19], np.ones(19)) is None
    flawless = Calibration.fit(np.linspace(0.7, 1, 40), np.ones(40))
    assert flawless.chance(0.02) < 0.7 and 0.95 < flawless.chance(0.9) < 1
