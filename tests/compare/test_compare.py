import shutil

import numpy as np
import pytest
from mlflow import MlflowClient
from sklearn.metrics.pairwise import cosine_similarity

from cfr_ray import Agent, InputError, TrainingError
from cfr_ray.cli.main import run
from cfr_ray.compare import experiment
from cfr_ray.compare.baselines.prompted import selection_prompt
from cfr_ray.data.sample import question_sample
from cfr_ray.report import plots
from tests import browser, tiny
from tests.compare.baselines import images
from tests.plain import Plain

SETTINGS = {**tiny.TRAINING, "domains.bins.data.description": "which bin"}


@pytest.fixture(scope="module")
def compared(trained, domains, tmp_path_factory):
    """A comparison that is interrupted before its last training, and the trainings in all."""
    agent = Agent(home=shutil.copytree(trained.home, tmp_path_factory.mktemp("compared") / "home"))
    data, trainings, train = [domains["bins"], domains["colour"]], [], experiment.train_experts

    def recorded(context, title, plans):
        (plan,) = plans
        rows = len(plan.data.rows) - plan.data.anchors, plan.data.anchors
        trainings.append((*rows, plan.settings.train.max_steps, bool(plan.data.start)))
        if len(trainings) == 3:
            raise KeyboardInterrupt
        return train(context, title, plans)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experiment, "train_experts", recorded)
        with pytest.raises(KeyboardInterrupt):
            agent.compare(data, overrides=SETTINGS, replay_rows=12)
        comparison = agent.compare(data, overrides=SETTINGS, replay_rows=12)
        assert agent.compare(data, overrides=SETTINGS, replay_rows=12) == comparison
    return agent, {method.method: method for method in comparison.methods}, trainings


def test_each_part_trains_once_on_the_same_budget(compared):
    # In turn, with replay, and jointly, which was interrupted. The agent's own experts are reused.
    assert compared[2] == [(24, 0, 48, True), (24, 12, 48, True), *[(48, 0, 96, False)] * 2]


def test_tuning_in_turn_forgets_and_the_experts_do_not(compared, trained, llava, domains):
    _, methods, _ = compared
    assert methods["cfr-ray"].matrix == methods["oracle"].matrix == trained.evaluate().matrix
    forgetting = {name: methods[name].metrics["BWT"].value for name in ("sequential", "replay")}
    assert forgetting["sequential"] < min(-50, forgetting["replay"])
    assert set(methods["joint"].metrics) == {"MFN"} and methods["joint"].metrics["MFN"].value > 50
    plain, folder = Plain(llava), domains["bins"]
    right = [
        plain.answer(row["question"], [(folder / row["image"]).read_bytes()]) == row["answer"]
        for row in tiny.read_rows(folder / "test.jsonl")
    ]
    assert methods["base"].accuracy["bins"].value == 100 * sum(right) / 9
    assert methods["prompted"].routing < methods["cfr-ray"].routing == 100
    assert methods["oracle"].stored_bytes == 2 * methods["sequential"].stored_bytes
    assert methods["replay"].stored_bytes > methods["sequential"].stored_bytes
    assert methods["sequential"].training_seconds > 0 == methods["base"].training_seconds


def test_cosine_routing_equals_scikit_learn_on_plain_features(compared, llava, domains):
    plain = Plain(llava)
    train, test = (
        np.array(
            [
                [plain.feature(*row) for row in tiny.asked(domains[name], split)]
                for name in ("bins", "colour")
            ]
        )
        for split in ("train", "test")
    )
    nearest = cosine_similarity(np.vstack(test), train.mean(1)).argmax(1)
    expected = 100 * np.mean(nearest == np.repeat([0, 1], 9))
    assert compared[1]["cosine"].routing == pytest.approx(expected)


def test_it_is_logged_to_mlflow_and_touches_no_release(compared, trained):
    agent, methods, _ = compared
    assert (agent.status(), agent.releases()) == (trained.status(), trained.releases())
    client = MlflowClient(*[f"sqlite:///{agent.home}/mlflow.db"] * 2)
    (logged,) = client.search_runs(["1"], "attributes.run_name = 'compare'")
    assert logged.data.metrics["sequential/BWT"] == methods["sequential"].metrics["BWT"].value
    assert not [file for file in (agent.home / "cache").rglob("*") if file.is_file()]


def test_the_report_shows_it_until_a_domain_of_it_is_purged(compared, tmp_path):
    agent = Agent(home=shutil.copytree(compared[0].home, tmp_path / "home"))
    assert run(["report", "--out", str(tmp_path / "a.html"), "--home", str(agent.home)]) == 0
    with browser.page_at((tmp_path / "a.html").as_uri()) as page:
        assert page.locator("#comparison tr").count() == 10
        assert page.locator("#routing tr").nth(1).inner_text().split() == ["bins", "9"]
        drawn = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
        assert drawn == [True] * 5
    agent.forget("colour", purge=True)
    agent.report(tmp_path / "a.html")
    assert "colour" not in (tmp_path / "a.html").read_text()
    assert not list(agent.home.rglob("comparison.json"))


def test_the_prompt_lists_each_description_under_a_letter():
    prompt = selection_prompt(question_sample("Why?", []), ["x-rays", "maps"]).question
    assert '"Why?"' in prompt and "\nA. x-rays\nB. maps\n" in prompt


def test_it_needs_two_domains_with_test_rows(agent, domains):
    with pytest.raises(InputError, match="2 to 26 domains"):
        agent.compare(domains["bins"])
    with pytest.raises(InputError, match="mixed: no test rows"):
        agent.compare(domains["bins"], domains["mixed"] / "train.jsonl")


@pytest.mark.parametrize("rates", ["", "fast", "1e-3,0", "nan", []])
def test_learning_rates_are_numbers_above_zero(trained, domains, rates):
    with pytest.raises(InputError, match="--learning-rates"):
        trained.compare(domains["bins"], domains["colour"], learning_rates=rates)


@pytest.fixture
def plans(monkeypatch):
    seen, train = [], experiment.train_experts

    def recorded(context, title, given):
        seen.extend(given)
        return train(context, title, given)

    monkeypatch.setattr(experiment, "train_experts", recorded)
    return seen


QUICK = {**tiny.TRAINING, "train.epochs": 3, "train.deepspeed": False}


def test_a_rate_is_chosen_on_unseen_rows_and_later_calls_reuse_what_is_done(agent, domains, plans):
    def compare(methods, rates="1e-9,0.02,1e30"):
        data = domains["bins"], domains["colour"]
        found = agent.compare(data, overrides=QUICK, methods=methods, learning_rates=rates)
        return {each.method: each for each in found.methods}

    first = compare("oracle")
    assert first["oracle"].learning_rate == 0.02
    # A fifth of the 24 rows is held out. The last rate diverges on the first domain.
    assert [len(plan.data.rows) for plan in plans] == [19] * 5
    assert plans[0].settings.train.projector_learning_rate == pytest.approx(5e-10)
    del plans[:]
    second = compare("base,disco+replay,oracle")
    assert list(second) == ["base", "disco+replay", "oracle"]
    assert (second["oracle"], second["base"].learning_rate) == (first["oracle"], None)
    assert [plan.data.anchors for plan in plans] == [19, 19, 0]
    del plans[:]
    shutil.rmtree(agent.home / "cache")
    assert compare("disco+replay")["disco+replay"] == second["disco+replay"] and not plans
    with pytest.raises(TrainingError, match=r"joint: training diverged at 1e\+30"):
        compare("joint", [1e30])


def test_cfr_ray_answers_by_heads_where_learn_would_and_lora_alone_does_not(agent, domains, plans):
    untrained = QUICK | {"train.max_steps": 1, "train.validation": 0.25, "expert.kind": "auto"}
    product, alone = agent.compare(
        domains["bins"], domains["colour"], overrides=untrained, methods="cfr-ray,lora"
    ).methods
    assert product.metrics["MFN"].value == 100 > 50 > alone.metrics["MFN"].value
    rates = sorted({plan.settings.train.learning_rate for plan in plans})
    assert rates == pytest.approx([0.0067, 0.02, 0.06]) and len(plans) == 6


def test_a_lear_agent_is_compared_as_it_learned(vit, tmp_path):
    data, agent = images.write_domains(tmp_path), Agent(home=tmp_path / "home")
    settings = images.SETTINGS | {"backbone.model": vit}
    agent.learn(data, config="lear-vit", overrides=settings)
    train = {"train": settings["train"]}
    comparison = agent.compare(data, overrides=train, methods="all", learning_rates=[0.03])
    methods = {each.method: each for each in comparison.methods}
    assert methods["cfr-ray"].matrix == agent.evaluate().matrix
    assert methods["cfr-ray"].routing == methods["no-losses"].routing == 100
    assert methods["sequential"].metrics["MFN"].value < methods["replay"].metrics["MFN"].value
    assert not [file for file in (agent.home / "cache").rglob("*") if file.is_file()]
    assert plots.methods(comparison).startswith("data:image/svg")
