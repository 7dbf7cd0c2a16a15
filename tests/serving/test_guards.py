import pkgutil

import pytest
import yaml
from fastapi import Request
from ray.serve import Application

from cfr_ray.serving.application import Arguments
from cfr_ray.serving.guards import check_caller
from cfr_ray.serving.protocol import ApiError


def arriving_at(address):
    return Request({"type": "http", "headers": [], "server": (address, 8000)})


def test_without_a_key_the_application_answers_on_loopback_only():
    check_caller(arriving_at("::ffff:127.0.0.1"), None, allow_open=False)
    check_caller(arriving_at("192.0.2.1"), None, allow_open=True)
    with pytest.raises(ApiError, match="CFR_API_KEY"):
        check_caller(arriving_at("192.0.2.1"), None, allow_open=False)


def test_the_serve_config_is_valid_and_builds_the_application(ray_cluster, trained, request):
    from ray.serve.schema import ServeDeploySchema

    text = (request.config.rootpath / "serve/config.yaml").read_text()
    config = ServeDeploySchema(**yaml.safe_load(text))
    assert config.http_options.host == "127.0.0.1"
    (application,) = config.applications
    build = pkgutil.resolve_name(application.import_path)
    assert isinstance(build(Arguments(**application.args, home=str(trained.home))), Application)
