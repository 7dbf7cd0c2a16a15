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


def test_a_head_that_beats_its_lora_answers_and_the_lora_is_kept(learned, tmp_path):
    assert [domain.via for domain in learned.status().domains] == ["head", "head"]
    assert learned.ask("which bin is this", tiny.png("green", 99)).answer == "no"
    assert learned.ask("which bin is this").confidence is None  # It has never seen such a row.
    learned.export(tmp_path / "out")
    assert (tmp_path / "out/experts/bank/adapter_model.safetensors").is_file()
    assert Agent(home=tmp_path / "out").ask("I forgot my PIN").answer == "pin"


def test_a_small_domain_gets_more_steps_than_its_epochs_and_a_validation_curve(learned):
    steps, losses = max(curve(learned, "bins", "loss")), curve(learned, "bins", "validation_loss")
    assert 3 * 12 < steps <= 100 and list(losses) == list(range(10, steps + 1, 10))


def test_an_image_sent_earlier_counts_only_for_a_turn_that_is_about_it(learned):
    first = [*tiny.user("hello", tiny.png("blue", 99)), {"role": "assistant", "content": "hi"}]
    for last, answer in [("so which bin is it?", "word"), ("I forgot my PIN", "pin")]:
        assert learned.ask([*first, {"role": "user", "content": last}]).answer == answer
    assert learned.ask([*first, *talk.chat("and this?")]).answer == "word"
    assert learned.ask([*first, *talk.chat("I forgot my PIN", "pin", "and why?")]).answer == "pin"


def test_the_papers_router_is_one_reroute_away(agent):
    before = agent.status().router_sha256
    agent.reroute({"router.kind": "ridge"})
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
    settings = TRAINING | {"train.max_steps": 1}
    for start in ("fresh", "nearest"):
        data = tiny.write_domain(agent.home / start, "which bin is this", ["yes", "no", "word"])
        agent.learn(data, overrides=settings | {"train.start": start})
        assert (curve(agent, start, "loss")[1] < 3) == (start == "nearest")
        agent.forget(start)
