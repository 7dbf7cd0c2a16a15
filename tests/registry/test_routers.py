"""Only the releases that may soon be served store their router."""

import pytest

from cfr_ray import Agent
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from tests import tiny


@pytest.mark.parametrize("way", ["promote", "export"])
def test_an_old_release_gets_the_same_router_from_its_moments(agent, tmp_path, way):
    before = agent.ask("what colour", tiny.png(), release=2)
    for shrinkage in (0.4, 0.3):
        assert agent.reroute({"router.shrinkage": shrinkage}).promoted
    registry = Registry(Home(agent.home), agent.name)
    assert [n for n in (1, 2, 3, 4) if registry.release(n).stores_router] == [3, 4]
    assert agent.status(release=2).problems == []
    assert agent.ask("what colour", tiny.png(), release=2) == before
    if way == "promote":
        assert agent.promote(2).champion == 2 and registry.release(2).stores_router
    else:
        agent = Agent(home=agent.export(tmp_path / "out", release=2).folder)
    assert agent.ask("what colour", tiny.png()) == before
