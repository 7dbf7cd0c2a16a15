import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize

from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.data.sample import Sample, Turn
from cfr_ray.heads import solvers
from cfr_ray.heads.calibration import Calibration
from cfr_ray.heads.cross_validation import _folds, cross_validate
from cfr_ray.heads.head import HeadKind
from cfr_ray.heads.ledger import Ledger
from cfr_ray.heads.moments import HeadMoments
from cfr_ray.heads.training_labels import TrainingLabels

LINEAR, FOURIER = HeadKind(), HeadKind(waves=2048)


def rows(count, seed=0, names="abcd"):
    random, labels = np.random.default_rng(seed), np.arange(count) % len(names)
    centres = np.random.default_rng(9).normal(size=(len(names), 6)) * 3
    return random.normal(size=(count, 6)) + centres[labels], [names[at] for at in labels]


def one_hot(answers, names="abcd"):
    return np.array(answers)[:, None] == list(names)


def test_a_linear_head_is_scikit_learns_ridge_on_standardised_features():
    features, answers = rows(80)
    solved = HeadMoments.of(LINEAR, {"text": features}, answers).solve()
    scale = np.sqrt(features.var(0) + 0.05 * features.var(0).mean())
    plain = Ridge(0.5 * 80).fit(features / scale, one_hot(answers))
    expected = plain.predict((new := rows(20, 1)[0]) / scale)
    found = solved.predict({"text": new})
    assert [each.answer for each in found] == ["abcd"[at] for at in expected.argmax(1)]
    leads = np.diff(np.sort(expected))[:, -1]
    np.testing.assert_allclose([each.lead for each in found], leads, atol=1e-8)


def test_fourier_features_give_the_gaussian_kernel_and_beside_an_image_its_product():
    text, image = normalize(rows(30)[0]), normalize(rows(30, 1, "xyz")[0])
    kernel = rbf_kernel(text, gamma=0.75)
    alone = FOURIER.rows({"text": text})
    assert np.abs(alone @ alone.T - kernel).mean() < 0.03
    both = FOURIER.rows({"text": text, "image": image})[:, :2048]
    assert np.abs(both @ both.T - kernel * (1 + image @ image.T) / 2).mean() < 0.03


def test_a_fourier_head_without_its_projection_is_scikit_learns_ridge(monkeypatch):
    monkeypatch.setattr(solvers, "_COSINE_WEIGHT", 0)
    features, answers = rows(80)
    moments = HeadMoments.of(FOURIER, {"text": features}, answers)
    scale, head = np.sqrt(moments.penalty), moments.solve()
    plain = Ridge(1).fit(FOURIER.rows({"text": features}) / scale, one_hot(answers))
    new = FOURIER.rows({"text": rows(20, 1)[0]})
    np.testing.assert_allclose(
        new @ head.weights + head.biases, plain.predict(new / scale), atol=1e-4
    )


@pytest.mark.parametrize("kind", [LINEAR, FOURIER])
@settings(max_examples=3)
@given(st.integers(4, 76))
def test_extending_stored_moments_equals_learning_at_once_and_can_be_undone(kind, cut):
    text, answers = rows(80)
    image = rows(80, 1)[0]
    image[:cut] = np.nan  # The first rows have no image.
    first = HeadMoments.of(kind, {"text": text[:cut]}, answers[:cut])
    later = HeadMoments.of(kind, {"text": text[cut:], "image": image[cut:]}, answers[cut:])
    both = HeadMoments.load((HeadMoments.load(first.dump()) + later).dump())
    at_once = HeadMoments.of(kind, {"text": text, "image": image}, answers)
    np.testing.assert_allclose(both.solve().weights, at_once.solve().weights, atol=1e-3)
    np.testing.assert_allclose((both - later).sums[:, : first.width], first.sums, atol=1e-9)


def test_a_label_with_one_row_is_given_and_a_lopsided_pair_is_not_tipped():
    features, answers = rows(200, names="abcde")
    kept = [at for at, answer in enumerate(answers) if answer != "e" or at == 4]
    head = HeadMoments.of(FOURIER, {"text": features[kept]}, [answers[at] for at in kept]).solve()
    assert np.mean([each.answer == "e" for each in head.predict({"text": features[4::5]})]) > 0.7
    noise = np.random.default_rng(0).normal(size=(600, 6))
    head = HeadMoments.of(FOURIER, {"text": noise[:400]}, ["no"] * 360 + ["yes"] * 40).solve()
    assert np.mean([each.answer == "no" for each in head.predict({"text": noise[400:]})]) > 0.9


def test_cross_validation_equals_solving_again_without_each_fold():
    features, answers = rows(50, names="abcdefghij")
    moments, subjects = HeadMoments.of(FOURIER, {"text": features}, answers), np.arange(50) // 3
    folds = cross_validate(moments, {"text": features}, answers, subjects)
    held = _folds(subjects, answers) == 2
    others = [answer for answer, is_held in zip(answers, held, strict=True) if not is_held]
    head = HeadMoments.of(FOURIER, {"text": features[~held]}, others).solve(moments.penalty)
    expected = [each.lead for each in head.predict({"text": features[held]})]
    found = [folds.predictions[row].lead for row in np.flatnonzero(held)]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    own = np.median([each.top for each in folds.predictions.values()])
    assert np.median([each.top for each in folds.strangers]) < own


def test_a_head_refuses_what_is_out_of_scope_unless_it_is_forced():
    features, answers = rows(60, names=["a", "b", OUT_OF_SCOPE])
    head = HeadMoments.of(FOURIER, {"text": features}, answers).solve()
    assert head.labels == ("a", "b") and head.predict({"text": features})[2].answer == OUT_OF_SCOPE
    assert head.predict({"text": features}, force=True)[2].answer in head.labels


def test_a_ledger_finds_each_copy_of_a_row_and_shows_no_hash_of_it():
    prompts = np.array([7, 8, 7, 2**64 - 1], np.uint64)
    first, second = (Ledger.of(name, prompts, ["a", "b", "c", None]) for name in "xy")
    assert not set(first.entries["hash"]) & {*prompts, *second.entries["hash"]}
    both = Ledger.load((first + second).dump())
    assert both.find(np.array([7, 9], np.uint64)) == [[0, 2, 4, 6], []]
    assert b'"c"' not in both.take(np.array([0, 1])).dump()["ledger.json"]


def answer_set(answers):
    samples = [Sample((Turn.of("user", ["?"]),), answers=(answer,)) for answer in answers]
    return TrainingLabels.of(samples, len(samples))


@pytest.mark.parametrize(
    ("answers", "closed", "suits_a_head"),
    [
        (["lost_card", "speed limit 50"] * 10, True, True),
        (["A", "B", "C", "D"] * 3, True, True),
        (["yes", "no"] * 10 + ["left", "axial", "liver"], False, True),
        (["1", "2", "3"] * 10, False, True),
        ([str(n) for n in range(10)] * 3, False, False),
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


def test_an_answer_takes_its_commonest_spelling():
    assert answer_set(["yes"] * 2 + ["Yes"] * 3 + ["no"]).distinct == ("no", "Yes")


def test_calibration_finds_the_true_chances():
    random = np.random.default_rng(0)
    evidence, tops = random.uniform(0, 1, (2, 5000))
    right = random.random(5000) < 1 / (1 + np.exp(2 - 5 * evidence - 2 * tops))
    assert Calibration.fit(evidence, right, tops) == pytest.approx((5, -2, 2), rel=0.15)
    assert Calibration.fit(evidence[:19], np.ones(19)) is None
    flawless = Calibration.fit(np.linspace(0.7, 1, 40), np.ones(40))
    assert flawless.chance(0.02) < 0.7 and 0.95 < flawless.chance(0.9) < 1
