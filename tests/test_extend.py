"""Routers and methods from another package."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cfr_ray import Agent, InputError, SettingsError
from cfr_ray.cli.main import run
from cfr_ray.config.plugins import ROUTERS
from tests import tiny
from tests.plain import Plain

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
METHOD = """
from cfr_ray.extend import MethodSpec

def load(settings):
    from cfr_ray.methods.lora.method import LoraMethod

    class Picky(LoraMethod):
        def inspect(self, sample, *, answers):
            if "bin" in sample.question:
                from cfr_ray import DataError
                raise DataError("no bins here")

    return Picky(settings)

SPEC = MethodSpec("Picky", load)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The manual's example, and a method beside it, installed by pip."""
    source, target = tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("site")
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (source / name).write_text(text)
    with (source / "nearest_mean.py").open("a") as file:
        file.write(METHOD)
    with (source / "pyproject.toml").open("a") as file:
        file.write('[project.entry-points."cfr_ray.methods"]\npicky = "nearest_mean:SPEC"')
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", target, source], check=True)
    return target


def test_an_outside_router_routes_and_is_named_where_it_is_missing(
    site, agent, llava, domains, monkeypatch
):
    with pytest.raises(SettingsError, match=r"router\.kind: should be one of gaussian, ridge, not"):
        agent.reroute({"router.kind": "nearest"})
    with monkeypatch.context() as patch:
        patch.syspath_prepend(site)
        assert run(["reroute", "--set", "router.kind=nearest", "--home", str(agent.home)]) == 3
        plain, question = Plain(llava), ("what colour", [tiny.png()])
        means = [
            np.mean([plain.feature(*row) for row in tiny.asked(domains[name], "train")], 0)
            for name in ("bins", "colour")
        ]
        scores = agent.ask(*question, release=3).scores
        expected = -np.linalg.norm(plain.feature(*question) - means, axis=1)
        np.testing.assert_allclose(list(scores.values()), expected, atol=1e-4)
    ROUTERS._loaded.clear()
    assert agent.status(release=3).problems == []
    with pytest.raises(SettingsError, match="nearest is not installed here"):
        agent.ask(*question, release=3)
    assert agent.reroute({"router.kind": "gaussian"}).evaluation.matrix[-1] == [100, 100]


def test_an_outside_method_learns(site, llava, domains, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site)
    agent = Agent(home=tmp_path)
    settings = {"method": "picky", "backbone.model": llava, **tiny.LASTING, **tiny.TRAINING}
    released = agent.learn(domains["colour"], overrides=settings)
    assert (released.method, released.evaluation.matrix) == ("picky", [[100]])
    with pytest.raises(InputError, match="no bins here"):
        agent.learn(domains["bins"])
