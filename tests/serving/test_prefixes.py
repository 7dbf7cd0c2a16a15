from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from cfr_ray import InputError, Settings
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.prefixes import checked_prefix, free_prefix
from cfr_ray.serving.routes import http_app


def test_the_first_agent_is_at_the_root_and_a_restart_keeps_its_place():
    assert free_prefix("xray", "ours", None, {}) == "/"
    assert free_prefix("xray", "ours", None, {"theirs": "/"}) == "/xray"
    assert free_prefix("xray", "ours", None, {"ours": "/xray"}) == "/xray"
    with pytest.raises(InputError, match="theirs has the route prefix /a"):
        free_prefix("xray", "ours", "/a", {"theirs": "/a"})
    with pytest.raises(InputError, match="--route-prefix"):
        free_prefix("v1", "ours", None, {"theirs": "/"})


@pytest.mark.parametrize("prefix", ["/v1", "/health/a", "/-", "/a b", "/a//b", "/..", "/{a}"])
def test_a_prefix_that_would_break_a_route_is_refused(prefix):
    with pytest.raises(InputError, match="cannot be a route prefix"):
        checked_prefix(prefix)


def test_a_bare_prefix_leads_to_the_page_and_its_files():
    app = http_app(
        Dispatcher(SimpleNamespace(options=dict), 1),
        Settings(serve={"hosts": "proxy.test"}),
        None,
        checked_prefix("team/xray/"),
    )
    client = TestClient(app, "https://proxy.test")
    page = client.get("/team/xray")
    assert page.history[0].headers["location"] == "./xray/"
    assert page.url == "https://proxy.test/team/xray/" and "playground/page.js" in page.text
    assert client.get(page.url.join("playground/page.js")).status_code == 200
