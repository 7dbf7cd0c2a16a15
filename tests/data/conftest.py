import pytest

from cfr_ray import Agent


@pytest.fixture
def check(tmp_path):
    def run(data, **settings):
        overrides = {f"data.{key}": value for key, value in settings.items()}
        return Agent(home=tmp_path / "no-home").check(data, overrides=overrides, samples=True)

    return run
