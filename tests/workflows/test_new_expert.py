"""The defaults of a new agent: validation, heads beside LoRAs, and closed sets."""

import random
import shutil

import pytest

from cfr_ray import Agent
from cfr_ray.data.sample import question_sample
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Sampling
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.registry.tracking import runs_tagged
from cfr_ray.runtime.in_process import InProcess
from tests import talk, tiny

TRAINING = {"train.learning_rate": 0.02, "train.dtype": "float32", "train.deepspeed": False}


@pytest.fixture(scope="module")
def learned(tmp_path_factory, llava, vit):
    root = tmp_path_factory.mktemp("auto")
    bins = tiny.write_domain(root / "bins", "which bin is this", ["yes", "no", "word"], train=48)
    settings = {"backbone.model": llava, "router.image_embedder": vit, **tiny.SMALL, **TRAINING}
    agent = Agent(home=root / "home")
    agent.learn(bins, config="cpu", overrides=settings | {"router.image_embedder_size": 16})
    agent.learn({"bank": talk.rows("bank")}, overrides=TRAINING | {"train.max_steps": 2})
    return agent


@pytest.fixture
def agent(learned, tmp_path):
    return Agent(home=shutil.copytree(learned.home, tmp_path / "home"))


def curve(agent, domain, key):
    registry = Registry(Home(agent.home), "default")
    run = next(runs_tagged(registry, "cfr.domain", domain))
    with registry.mlflow() as client:
        return {p.step: p.value for p in client.get_metric_history(run.info.run_id, key)}


def test_a_good_head_answers_and_no_lora_is_trained(learned, tmp_path):
    assert [domain.via for domain in learned.status().domains] == ["head", "head"]
    assert learned.ask("which bin is this", tiny.png("green", 99)).answer == "no"
    assert learned.ask("which bin is this").confidence is None  # It has never seen such a row.
    assert curve(learned, "bins", "loss") == {}


def test_a_small_domain_gets_more_steps_than_its_epochs_and_then_learns_its_validation_rows(agent):
    words = tiny.WORDS.split()
    rows = [{"question": f"say {word}", "answer": word} for word in words]
    settings = TRAINING | {"expert.kind": "lora", "train.validation": 0.2}
    plans = []
    with pytest.MonkeyPatch.context() as patch:
        train = InProcess.train
        patch.setattr(InProcess, "train", lambda *a: (plans.extend(a[1]), train(*a))[1])
        agent.learn({"words": rows}, overrides=settings)
    losses, (first, second) = curve(agent, "words", "validation_loss"), plans
    assert 3 * 4 < max(losses) <= 100 and list(losses) == list(range(10, max(losses) + 1, 10))
    assert len(first.data.rows) < len(second.data.rows) == len(rows)
    assert second.steps == min(losses, key=losses.get)


def test_a_lora_that_is_far_behind_its_head_after_a_trial_is_given_up(agent):
    chance, rows = random.Random(0), []
    for n, row in enumerate(talk.rows("kitchen") * 4):
        answer = row["answer"] if n % 4 else chance.choice([*talk.INTENTS["kitchen"]])
        rows.append({"question": f"{n} {row['question']}", "answer": answer})
    done = agent.learn({"kitchen": rows}, overrides=TRAINING | {"train.learning_rate": 1e-9})
    assert "after a trial of 50 steps, so it was given up" in done.why["kitchen"]
    assert done.domains[-1].via == "head" and agent.forget("kitchen", rows=rows[:1]).forgotten_rows


def test_an_image_sent_earlier_counts_only_for_a_turn_that_is_about_it(learned):
    first = [*tiny.user("hello", tiny.png("blue", 99)), {"role": "assistant", "content": "hi"}]
    for last, answer in [("so which bin is it?", "word"), ("I forgot my PIN", "pin")]:
        assert learned.ask([*first, {"role": "user", "content": last}]).answer == answer
    assert learned.ask([*first, *talk.chat("and this?")]).answer == "word"
    assert learned.ask([*first, *talk.chat("I forgot my PIN", "pin", "and why?")]).answer == "pin"


def test_the_ridge_router_is_one_reroute_away(agent):
    before = agent.status().router_sha256
    agent.reroute({"router.kind": "ridge", "router.view": "text"})
    assert agent.ask("which bin is this", tiny.png("green", 99)).answer == "no"
    assert agent.reroute({"router.kind": "gaussian"}).router_sha256 == before


def test_the_lora_answers_where_only_it_can_tell_and_has_a_confidence(agent):
    """The embedder lowers the letter case, so that the head cannot see it."""
    rows = [
        {"question": f"{n} say {word}", "answer": answer}
        for n in range(60)
        for word, answer in [("red", "yes"), ("RED", "no")]
    ]
    released = agent.learn({"case": rows}, overrides=TRAINING | {"train.validation": 0.2})
    answer = agent.ask("7 say RED")
    assert (answer.answer, answer.via, released.domains[-1].via) == ("no", "lora", "lora")
    assert 0.8 < answer.confidence < 1
    assert (agent.ask("7 say RED", expert="base").via) == "base"


@pytest.mark.parametrize("closed", [True, False])
def test_an_untrained_lora_keeps_to_a_closed_set_also_when_sampling(agent, closed):
    settings = {"expert.kind": "lora", "expert.closed": closed, "train.max_steps": 1}
    agent.learn({"kitchen": talk.rows("kitchen")}, overrides=settings | {"generate.max_tokens": 12})
    release = Registry(Home(agent.home), "default").release("challenger")
    sample, expert_set = question_sample("what now", []), release.expert_set()
    samplings = (Sampling(None, t, seed=t) for t in range(3))
    requests = [Request(sample, expert_set, "kitchen", each, force=True) for each in samplings]
    InProcess().model(release.manifest.settings).engine.run(requests)
    assert [r.answer().answer in talk.INTENTS["kitchen"] for r in requests] == [closed] * 3


def test_answers_that_follow_from_nothing_stop_training_early_and_are_warned_of(agent):
    chance = random.Random(0)
    answers = chance.choices(["yes", "no", "red"], [8, 1, 1], k=60)
    rows = [{"question": f"sign {chance.random()}", "answer": answer} for answer in answers]
    settings = TRAINING | {"train.epochs": 20, "train.validation": 0.3, "expert.kind": "lora"}
    released = agent.learn({"noise": rows}, overrides=settings)
    assert "no better than always giving the commonest answer" in released.warnings[-1]
    assert max(curve(agent, "noise", "loss")) < 20 * 11


def test_a_new_lora_can_start_from_the_nearest(agent):
    settings = TRAINING | {"expert.kind": "lora", "train.validation": 0}
    first = tiny.write_domain(agent.home / "first", "which bin is this", ["yes", "no", "word"])
    agent.learn(first, overrides=settings)
    settings["train.max_steps"] = 1
    for start in ("fresh", "nearest"):
        data = tiny.write_domain(agent.home / start, "which bin is this", ["yes", "no", "word"])
        agent.learn(data, overrides=settings | {"train.start": start})
        assert (curve(agent, start, "loss")[1] < 3) == (start == "nearest")
        agent.forget(start)
