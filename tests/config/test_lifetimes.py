"""What a `--set` does to an agent: it lasts and is shown, holds for one call, or is refused."""

import shlex

import pytest

from cfr_ray import Agent, SettingsError
from cfr_ray.cli import display
from cfr_ray.cli.main import run
from tests import tiny

QUICK = {"train.max_steps": 1, "train.deepspeed": False}


def test_a_lasting_setting_is_printed_and_status_shows_it_with_no_secret(agent, domains, capsys):
    lasting = {"expert.rank": "2", "serve.upstream": "https://me:secret@host:1/v1?key=secret"}
    released = agent.learn(domains["mixed"], overrides=QUICK | lasting | {"review.margin": 100})
    assert released.lasting == {"expert.rank": 2, "serve.upstream": "https://host:1/v1"}
    status = agent.status(release=released.release)
    assert released.lasting.items() <= status.settings.items()
    assert status.settings.keys().isdisjoint(["review.margin", "train.max_steps", "train.seed"])
    for result in (released, status):
        display.show(result)
        assert "  expert.rank: 2\n" in capsys.readouterr().out
        assert "secret" not in result.model_dump_json()


def test_upgrade_reviews_with_the_calls_margin_and_does_not_keep_it(agent, domains):
    overrides = {"train.deepspeed": False, "review.margin": 77, "expert.rank": 2}
    upgraded = agent.upgrade(domains["bins"], to="new", overrides=overrides)
    assert "77 points" in upgraded.reason and upgraded.lasting == {"expert.rank": 2}
    assert "review.margin" not in Agent("new", agent.home).status().settings
    assert agent.upgrade(to="new", overrides=overrides).learned == []
    with pytest.raises(SettingsError, match="no new release"):
        agent.upgrade(to="new", overrides=overrides | {"expert.rank": 3})


def test_a_learn_that_skips_every_domain_refuses_a_new_lasting_value(agent, domains, llava):
    same = {"backbone.model": llava, **tiny.LASTING, **tiny.TRAINING}
    assert agent.learn(domains["colour"], config="cpu", overrides=same).learned == []
    with pytest.raises(SettingsError, match="no new release") as refusal:
        agent.learn(domains["colour"], overrides=same | {"router.fallback": "Not mine."})
    advice = shlex.split(str(refusal.value).partition("run: cfr ")[2])
    assert run([*advice, "--home", str(agent.home)]) == 0
    assert agent.status().settings["router.fallback"] == "Not mine."


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("check", "generate.max_tokens"),
        ("check", "train.epochs"),
        ("check", "domains.other.data.question"),
        ("predict", "serve.max_requests"),
        ("predict", "domains.colour.data.question"),
        ("predict", "domains.other.data.tolerance"),
        ("evaluate", "serve.max_requests"),
        ("compare", "review.margin"),
    ],
)
def test_a_setting_that_the_command_would_ignore_is_refused(trained, domains, command, key):
    with pytest.raises(SettingsError, match=f"^{key}: "):
        getattr(trained, command)(domains["colour"], overrides={key: 1})


def test_serve_and_a_stored_evaluation_refuse_what_they_would_ignore(trained):
    with pytest.raises(SettingsError, match="`serve` does not use"):
        trained.serve(overrides={"data.question": "Why?"})
    with pytest.raises(SettingsError, match="`evaluate` does not use"):
        trained.evaluate(overrides={"encode.batch_size": 1})
