import pkgutil
from types import SimpleNamespace

import pytest
import yaml
from fastapi import Request
from fastapi.testclient import TestClient
from ray.serve import Application

from cfr_ray import Settings
from cfr_ray.serving.application import Arguments
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.guards import check_keyless_caller, key_digest
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.routes import http_app

SHOP = "https://shop.example"


def arriving_at(address):
    return Request({"type": "http", "method": "GET", "headers": [], "server": (address, 8000)})


def test_without_a_key_the_application_answers_on_loopback_only():
    check_keyless_caller(arriving_at("::ffff:127.0.0.1"), allow_open=False)
    check_keyless_caller(arriving_at("192.0.2.1"), allow_open=True)
    with pytest.raises(ApiError, match="CFR_API_KEY"):
        check_keyless_caller(arriving_at("192.0.2.1"), allow_open=False)


def client_of(key=None, **serve):
    """Its application has no replica, so a request that passes the guards gets a 400 or a page."""
    dispatcher = Dispatcher(SimpleNamespace(options=dict), 1)
    app = http_app(dispatcher, Settings(serve=serve), key_digest(key))
    return TestClient(app, "http://127.0.0.1:8000")


@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        ({"Host": "other.example:8000"}, "--set serve.hosts=other.example"),
        ({"Host": "127.0.0.1.other.example"}, "serve.hosts"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "serve.hosts"),
        ({"Origin": "https://other.example"}, "--set serve.origins=https://other.example"),
        ({"Origin": "http://127.0.0.1:3000"}, "serve.origins"),
        ({"Origin": "https://proxy.example:3000"}, "serve.origins"),
        ({"Origin": "null"}, "serve.origins"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, "serve.origins"),
    ],
)
def test_without_a_key_every_route_refuses_another_site(headers, setting):
    client = client_of(allow_no_key=True, hosts="proxy.example", origins=SHOP)
    for path in ("/", "/health", "/inbox", "/playground/page.js", "/v1/models", "/v1/feedback"):
        for method in ("GET", "POST", "OPTIONS"):
            response = client.request(method, path, headers=headers, json={})
            assert (response.status_code, setting in response.text) == (403, True)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "localhost:8000", "Origin": "http://localhost:8000"},
        {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"},
        {"Host": "[::1]"},
        {"Host": "192.0.2.7:8000"},
        {"Host": "Proxy.example:8443", "Origin": "https://proxy.example:8443"},
        {"Origin": "https://proxy.example"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
    ],
)
def test_addresses_its_own_page_and_a_listed_proxy_are_answered(headers):
    client = client_of(hosts="proxy.example")
    page = client.get("/", headers=headers)
    assert page.status_code == 200
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert client.post("/v1/route", headers=headers, json={}).status_code == 400


@pytest.mark.parametrize(
    "kind", [None, "Text/Plain; a=application/json", "application/x-www-form-urlencoded"]
)
def test_without_a_key_a_body_that_needs_no_preflight_is_refused(kind):
    headers = {"Content-Type": kind} if kind else {}
    response = client_of().post("/v1/feedback", content="{}", headers=headers)
    assert (response.status_code, "application/json" in response.text) == (415, True)
    headers |= {"Authorization": "Bearer k", "Host": "any.example"}
    assert client_of("k").post("/v1/route", content="{}", headers=headers).status_code == 400


@pytest.mark.parametrize("key", [None, "k"])
def test_a_listed_origin_passes_the_preflight_and_may_read_the_reply(key):
    client, origin = client_of(key, origins="https://Shop.example:443/"), {"Origin": SHOP}
    asked = {"Access-Control-Request-Method": "POST"}
    asked["Access-Control-Request-Headers"] = "authorization,content-type,x-stainless-os"
    preflight = client.options("/v1/route", headers=origin | asked)
    reply = client.post("/v1/route", headers=origin | {"Authorization": "Bearer k"}, json={})
    assert (preflight.status_code, reply.status_code) == (200, 400)
    assert {each.headers["access-control-allow-origin"] for each in (preflight, reply)} == {SHOP}


@pytest.mark.parametrize(
    "headers", [{"Origin": SHOP}, {"Host": "proxy.example"}, {"X-Forwarded-For": "192.0.2.7"}]
)
def test_a_listed_origin_or_a_proxy_does_not_open_the_inbox(headers):
    response = client_of(hosts="proxy.example", origins=SHOP).get("/v1/inbox", headers=headers)
    assert (response.status_code, "this needs a key" in response.text) == (403, True)


def test_the_serve_config_is_valid_and_builds_the_application(ray_cluster, trained, request):
    from ray.serve.schema import ServeDeploySchema

    text = (request.config.rootpath / "serve/config.yaml").read_text()
    config = ServeDeploySchema(**yaml.safe_load(text))
    assert config.http_options.host == "127.0.0.1"
    (application,) = config.applications
    build = pkgutil.resolve_name(application.import_path)
    assert isinstance(build(Arguments(**application.args, home=str(trained.home))), Application)
