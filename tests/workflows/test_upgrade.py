"""Learning an agent's domains again, on another backbone."""

import json
import shutil
from pathlib import Path

import pytest

from cfr_ray import Agent, DataError, InputError, SettingsError, Upgraded
from cfr_ray.cli import display
from cfr_ray.cli.main import run
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.values import with_values
from cfr_ray.data.finding import find_files
from cfr_ray.data.location import Location
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.runtime.in_process import InProcess
from cfr_ray.workflows.upgrade import plan as upgrade_plan
from cfr_ray.workflows.upgrade.settings import UpgradeSettings
from tests import tiny

QUICK = {
    "train.max_steps": 1,
    "train.deepspeed": False,
    "generate.max_tokens": 1,
    "review.margin": 100,
}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.save_internvl(tmp_path_factory.mktemp("other"))


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    """A stored home. Its data is looked for in an empty folder, since its paths may exist here."""

    def unpack(name):
        archive = Path(__file__).parents[1] / f"stored/{name}.tar.xz"
        shutil.unpack_archive(archive, tmp_path, filter="data")
        return tmp_path / "home"

    empty = Location.of(tmp_path / "empty")
    monkeypatch.setattr(upgrade_plan, "find_files", lambda place: find_files(empty / place.name))
    return unpack


@pytest.fixture
def with_heads(unpacked, tmp_path, monkeypatch):
    """A head answers bins, and a LoRA colour. The data of both is gone."""
    monkeypatch.setenv("CFR_TEXT_EMBEDDER_FOLDER", str(tmp_path / "text"))
    monkeypatch.setenv("CFR_IMAGE_EMBEDDER_FOLDER", str(tmp_path / "vit"))
    return Agent(home=unpacked("format-2"))


def manifest(agent, name, release="challenger"):
    return Registry(Home(agent.home), name).release(release).manifest


def outcomes(result):
    return {domain.name: domain.outcome for domain in result.upgraded}


def stored(agent):
    folder = Registry(Home(agent.home), agent.name).shelf.root
    files = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return agent.releases(), agent.status(), files


def test_a_domain_keeps_its_settings_and_one_whose_data_is_gone_is_named_first(agent, other, capfd):
    before = stored(agent)
    command = ["upgrade", "--to", "new", "--home", str(agent.home), "--json"]
    settings = ["--set", f"backbone.model={other}", "--set", "train.deepspeed=false"]
    assert run([*command, *settings, "--set", "train.epochs=4"]) == 3
    out, err = capfd.readouterr()
    assert err.index("bins: Its data is gone") < err.index("colour: checking")
    result = Upgraded(**json.loads(out))
    assert (result.left_out, result.learned, result.backbone) == (["bins"], ["colour"], str(other))
    new = manifest(agent, "new")
    assert (new.settings.train.learning_rate, new.settings.train.epochs) == (0.02, 4)
    assert new.defaults.train == manifest(agent, "default").defaults.train
    assert Agent("new", agent.home).ask("what colour", tiny.png("blue")).answer == "blue"
    display.show(result)
    lines = [line.split() for line in capfd.readouterr().out.splitlines()]
    assert ["bins", "left", "out", "100.0", "-", "LoRA", "-"] in lines
    assert ["colour", "learned", "100.0", "100.0", "LoRA", "LoRA"] in lines
    assert stored(agent) == before


def test_a_rerun_goes_on_after_a_crash_with_the_rest_of_an_extended_domain(
    agent, other, domains, tmp_path, monkeypatch
):
    more = tiny.write_domain(tmp_path / "more", "what colour", "abc", train=6, test=0, first=50)
    (more / "train.jsonl").write_text((more / "train.jsonl").read_text().replace("answer", "said"))
    own = {"domains.colour.data.columns.answer": "said", "train.seed": 7, "generate.max_tokens": 6}
    agent.learn(f"colour={more}", extend=True, overrides=QUICK | own)
    arguments = {"to": "new", "overrides": QUICK | {"backbone.model": other}}
    real, trained = InProcess.train, []

    def train(executor, plans, *others):
        trained.extend((plan.data.domain, plan.settings.train.seed) for plan in plans)
        if len(trained) == 3:
            raise KeyboardInterrupt
        return real(executor, plans, *others)

    monkeypatch.setattr(InProcess, "train", train)
    with pytest.raises(KeyboardInterrupt):
        agent.upgrade(domains["bins"], **arguments)
    result = agent.upgrade(domains["bins"], **arguments)
    assert trained == [("bins", 0), ("colour", 0), ("colour", 7), ("colour", 7)]
    assert [(d.name, d.rows) for d in result.domains] == [("bins", 24), ("colour", 30)]
    assert [(d.same_test, d.notes) for d in result.upgraded] == [(True, [])] * 2
    assert agent.upgrade(**arguments).learned == []
    with pytest.raises(SettingsError, match="begun with other settings"):
        agent.upgrade(to="new", config="cpu")


def test_a_head_is_carried_with_no_data_and_gives_way_to_data(with_heads, other, tmp_path):
    settings = QUICK | {"backbone.model": other}
    result = with_heads.upgrade(to="new", overrides=settings)
    assert outcomes(result) == {"bins": "carried", "colour": "left_out"}
    bins, image = result.upgraded[0], tiny.png("green", "bins49")
    assert (bins.old_accuracy, bins.new_accuracy, bins.same_test) == (100, 100, True)
    new = Agent("new", with_heads.home)
    answer = new.ask("which bin is this", image)
    assert (answer.answer, answer.via) == ("no", "head")
    assert answer.familiarity > 0
    assert new.ask("say a word").answer == "Sorry." and new.status().problems == []

    found = tiny.write_domain(tmp_path / "bins", "which bin is this", "xyz", train=18)
    result = with_heads.upgrade(found, to="new", overrides=settings | {"expert.kind": "head"})
    assert outcomes(result)["bins"] == "learned" and not result.upgraded[0].same_test
    assert "18 now" in result.upgraded[0].notes[0]
    assert new.ask("which bin is this", image, expert="bins").answer == "y"


def test_a_head_that_lost_to_its_lora_is_carried_for_python_rows(with_heads, other, monkeypatch):
    words = ["red", "green", "blue"] * 6
    rows = [{"question": f"say {word} " * 3, "answer": word} for word in words]
    with monkeypatch.context() as patch:
        patch.setenv("CFR_BACKBONE_FOLDER", str(with_heads.home.parent / "backbone"))
        for module in ("choice", "trial"):
            patch.setattr(f"cfr_ray.workflows.learn.{module}.SURE", 2)
        lasting = {"train.validation": 0, "domains.words.expert.kind": "auto"}
        lasting["generate.max_tokens"] = 6  # The stored answers hold only under their own limit.
        with_heads.learn({"words": rows}, overrides=QUICK | lasting)
    result = with_heads.upgrade(to="new", overrides={"backbone.model": other}, without="bins")
    words = result.upgraded[-1]
    assert (words.outcome, words.old_via, words.new_via) == ("carried", "lora", "head")
    assert "passed from Python" in words.notes[0] and result.left_out == ["bins", "colour"]
    new = Agent("new", with_heads.home)
    assert [new.ask(row["question"]).answer for row in rows[:3]] == ["red", "green", "blue"]
    with pytest.raises(SettingsError, match="no prompt view"):  # It was the old backbone's.
        new.reroute({"router.kind": "ridge"})


def test_a_head_that_cannot_be_carried_is_refused_with_the_reason(with_heads):
    for change, reason in [
        ({"router.image_embedder_size": 32}, "it needs router.image_embedder_size=16"),
        ({"router.kind": "ridge"}, "router.kind=ridge reads the prompt view"),
    ]:
        with pytest.raises(InputError, match=f"bins: Its data is gone .* carried over: {reason}"):
            with_heads.upgrade(to="new", overrides=change)
    assert not Registry(Home(with_heads.home), "new").exists()


def test_settings_outlive_gc_and_an_enrolled_adapter_is_named(
    agent, llava, other, domains, tmp_path
):
    adapter = tiny.save_adapter(llava, tmp_path / "adapter", 0)
    reading = {"data.scorer": "any", "review.margin": 100}
    agent.learn(domains["mixed"], adapter=adapter, overrides=reading)
    agent.forget("bins")
    agent.promote("challenger")
    agent.gc(0)
    result = agent.upgrade(to="new", overrides=QUICK | {"backbone.model": other})
    kept, (enrolled,) = (domain.notes for domain in result.upgraded)
    assert not kept and "adapter was enrolled" in enrolled
    assert manifest(agent, "new", 1).settings.train.learning_rate == 0.02
    assert manifest(agent, "new").settings.data.scorer == "any"


def test_format_1_agents_are_upgraded_with_either_method(unpacked, other, vit, domains):
    home = unpacked("format-1")
    result = Agent(home=home).upgrade(
        domains["bins"], to="new", overrides=QUICK | {"backbone.model": other}
    )
    assert (result.left_out, result.upgraded[0].notes) == (["colour"], [])
    assert manifest(Agent(home=home), "new").settings.train.learning_rate == 0.02
    Agent(home=home).gc(0)  # It ends the release of bins, which alone had its settings.
    result = Agent(home=home).upgrade(
        domains["bins"], to="later", overrides=QUICK | {"backbone.model": other}
    )
    assert "training settings has ended" in result.upgraded[0].notes[0]

    lear = Agent("lear", home)
    with pytest.raises(DataError, match=r"No domain can be learned(?s:.*)add bins=DATA"):
        lear.upgrade(to="vit", overrides={"backbone.model": vit})
    result = lear.upgrade(domains["bins"], to="vit", overrides=QUICK | {"backbone.model": vit})
    assert (result.method, result.backbone) == ("lear", str(vit))
    assert Agent("vit", home).ask(images=tiny.png("green")).answer == "no"
    for name, message in [
        ("lear", "that is the agent to upgrade"),
        ("new", "not an upgrade of lear"),
    ]:
        with pytest.raises(InputError, match=message):
            lear.upgrade(domains["bins"], to=name)


def test_every_domain_is_checked_before_the_first_is_learned(agent, domains, tmp_path):
    colour = shutil.copytree(domains["colour"], tmp_path / "colour")
    (colour / "images/0.png").unlink()
    with pytest.raises(DataError, match="image not found"):
        agent.upgrade(domains["bins"], colour, to="new")
    with pytest.raises(InputError, match="no domain 'mixed'"):
        agent.upgrade(domains["mixed"], to="new")
    assert not Registry(Home(agent.home), "new").exists()


def test_a_preset_wins_over_a_domains_own_settings_and_set_over_both(other):
    old = RequestedSettings.of("gpu", {"router.fallback": "No."}).for_new_agent(lambda: False)
    own = {"train.learning_rate": 1, "train.seed": 5, "train.workers": 8, "data.holdout": 0.2}
    past = with_values(old, own | {"train.batch_size": 64})
    asked = {"backbone.model": other, "domains.a.train.batch_size": 2}
    settings = UpgradeSettings(old, None, RequestedSettings.of("cpu", asked), lambda: False)
    new = with_values(settings.defaults, settings.values_for("a", past))
    assert (new.train.learning_rate, new.train.batch_size, new.train.seed) == (1.5e-4, 2, 5)
    assert (new.train.workers, new.cluster.gpus_per_worker) == (1, None)
    assert (new.backbone.image_size, new.data.holdout, new.router.fallback) == (None, 0.2, "No.")
    assert settings.replaced("a", past) == {"train.learning_rate": 1}
