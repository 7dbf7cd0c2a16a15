"""The promise, on seeded streams in which every answer's verdict is known."""

import json
import random
from itertools import count

import numpy as np
import pytest
from scipy.stats import chi2

from cfr_ray.teacher.limit import Bands
from cfr_ray.teacher.promise import Action, Guess, Promise

LABELS = [f"label {number}" for number in range(40)]


def calibrated(confidence):
    return confidence


def overconfident(confidence):
    return confidence**4


def underconfident(confidence):
    return confidence**0.3


def noisy(confidence):
    return 0.97 * confidence


class Stream:
    """Requests to one task. Most answers are sure, and a tenth of them are far from it."""

    def __init__(self, seed, agreement=0.95, audit=0.05):
        self.promise = Promise(agreement, audit, seed)
        self.random = random.Random(f"stream {seed}")
        self.times = count()

    def guess(self, release=1, prompt=None):
        time = next(self.times)
        confidence = 1 - 0.8 * self.random.random() ** 8
        return Guess(confidence, self.random.choice(LABELS), release, prompt or str(time), time)

    def send(self, guess, agreed, label=None):
        decision = self.promise.decide(guess)
        if decision.action is not Action.ANSWER:
            self.promise.report(decision, agreed, label)
        return decision.action

    def run(self, requests, chance=calibrated, changed=(), release=1):
        """Return each request's action, and the chance that the teacher agreed with it."""
        actions, chances = [], []
        for _ in range(requests):
            guess = self.guess(release)
            chances.append(0.0 if guess.label in changed else chance(guess.confidence))
            actions.append(self.send(guess, self.random.random() < chances[-1]))
        return np.array(actions), np.array(chances)


@pytest.mark.parametrize("chance", [calibrated, overconfident, underconfident, noisy])
@pytest.mark.parametrize("seed", range(3))
def test_our_answers_agree_as_promised_however_the_confidence_is_calibrated(chance, seed):
    actions, chances = Stream(seed).run(5000, chance)
    assert (actions == Action.ANSWER).mean() > 0.15
    assert chances[actions == Action.ANSWER].mean() >= 0.95


def test_a_good_expert_takes_most_of_the_traffic_and_the_set_share_is_audited():
    actions, _ = Stream(0).run(8000)
    answered, audited = (actions == Action.ANSWER).sum(), (actions == Action.AUDIT).sum()
    assert answered > 0.7 * len(actions)
    assert audited / (answered + audited) == pytest.approx(0.05, abs=0.01)


def test_a_higher_promise_answers_less():
    shares = [
        (Stream(0, agreement).run(3000)[0] == Action.ANSWER).mean() for agreement in (0.8, 0.95, 1)
    ]
    assert shares[0] > shares[1] > shares[2] == 0


@pytest.mark.parametrize("audit, never", [(0, Action.AUDIT), (1, Action.ANSWER)])
def test_no_sure_request_is_audited_or_all_are(audit, never):
    actions, _ = Stream(0, audit=audit).run(1000)
    assert set(actions) == set(Action) - {never}


@pytest.mark.parametrize("seed", range(3))
def test_an_expert_that_is_sure_but_often_wrong_answers_nothing(seed):
    actions, _ = Stream(seed).run(2500, lambda _: 0.85)
    assert Action.ANSWER not in actions


def test_a_faultless_expert_answers_after_a_hundred_checks_and_not_before():
    stream = Stream(0)
    actions = [stream.send(Guess(0.9, "a", 1, str(at), at), True) for at in range(200)]
    assert actions[:100] == [Action.HAND_OVER] * 100
    assert Action.HAND_OVER not in actions[100:]


def test_repeats_of_a_prompt_are_one_check():
    stream = Stream(0)
    for at in range(500):
        stream.send(stream.guess(prompt=str(at % 10)), True)
    assert stream.promise.figures().checks == 10
    assert stream.promise.limit is None


def test_a_prompt_that_we_got_wrong_goes_to_the_teacher_until_we_get_it_right():
    stream = Stream(0, audit=0)
    stream.run(1000)
    wrong = Guess(1.0, "a", 1, "again", 1000)
    stream.promise.observe(wrong, False)
    stream.promise.observe(Guess(1.0, "a", 1, "another", 1001), True)
    assert {stream.send(wrong, False) for _ in range(50)} == {Action.HAND_OVER}
    assert stream.promise.outdated() == {}
    assert [stream.send(wrong, True) for _ in range(2)] == [Action.HAND_OVER, Action.ANSWER]


def test_an_answer_with_no_confidence_is_handed_over_and_raises_no_alarm():
    stream = Stream(0)
    stream.run(1000)
    actions = {stream.send(Guess(None, "a", 1, f"odd {at}", at), False) for at in range(100)}
    assert actions == {Action.HAND_OVER}
    assert stream.promise.limit is not None


@pytest.mark.parametrize("seed", range(3))
def test_traffic_goes_back_after_a_change_of_mind_and_returns_with_a_new_release(seed):
    stream, changed = Stream(seed), LABELS[:4]
    stream.run(4000)
    assert stream.promise.outdated() == {}
    stream.run(1000, changed=changed)
    actions, chances = stream.run(1000, changed=changed)
    assert chances[actions == Action.ANSWER].mean() >= 0.95
    assert set(stream.promise.outdated()) == set(changed)
    assert 3900 < np.median(list(stream.promise.outdated().values())) < 5000
    stream.run(1000, release=2)
    actions, _ = stream.run(1000, release=2)
    assert (actions == Action.ANSWER).mean() > 0.7


@pytest.mark.parametrize("seed", range(3))
def test_a_bad_release_loses_the_traffic_within_two_hundred_requests(seed):
    stream = Stream(seed)
    stream.run(3000)
    stream.run(200, lambda _: 0.5, release=2)
    assert stream.promise.limit is None
    assert stream.promise.figures().alarms == 1


def test_labels_that_the_teacher_never_gave_send_the_traffic_back():
    stream = Stream(0)
    stream.run(3000)
    for number in range(4):
        assert stream.promise.limit is not None or number > 1
        stream.send(Guess(0.2, LABELS[number], 1, f"new {number}", 3000), False, f"new {number}")
    assert stream.promise.limit is None


def test_the_evidence_outlasts_a_restart_and_meets_new_settings():
    stream = Stream(0)
    stream.run(2000)
    stream.run(1500, changed=LABELS[:4])
    state = json.loads(json.dumps(stream.promise.state()))
    same, stricter = Promise(0.95, 0.05), Promise(0.98, 0.05)
    same.restore(state)
    stricter.restore(state)
    assert same.state() | {"limit": None} == stream.promise.state() | {"limit": None}
    assert set(same.outdated()) == set(LABELS[:4])
    assert same.limit == pytest.approx(stream.promise.limit, abs=0.1)
    assert stricter.limit is None or stricter.limit > same.limit


def test_with_equal_weights_the_bound_is_the_exact_one_for_a_poisson_count():
    agreed = np.arange(500) >= 7
    limit = Bands.of(np.full(500, 0.9), agreed).lowest_limit(np.full(10, 0.9), 0.95, 0.95)
    assert limit.agreement == pytest.approx(1 - 7 / 500)
    assert limit.bound == pytest.approx(1 - chi2.ppf(0.95, 2 * 8) / 2 / 500)


def test_bands_weigh_by_their_traffic_and_not_by_their_checks():
    confidences, agreed = np.repeat([0.6, 0.9], 500), np.arange(1000) >= 100
    limit = Bands.of(confidences, agreed).lowest_limit(np.repeat([0.6, 0.9], [10, 90]), 0.95, 0.95)
    assert limit.confidence == 0.6
    assert limit.agreement == pytest.approx(0.1 * 0.8 + 0.9)
