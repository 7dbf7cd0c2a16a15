"""Settings that an older or a newer version stored."""

import json
import shutil

import pytest

from cfr_ray import Agent, Settings
from cfr_ray.config.requested import flatten
from cfr_ray.config.settings import TrainSettings
from cfr_ray.config.stored import FIRST_VALUES, expert_recipe
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Manifest
from cfr_ray.registry.store import MANIFEST_TAG, Registry
from tests import tiny


def newer(manifest):
    for settings in (manifest["settings"], manifest["defaults"]):
        settings["router"]["temperature"] = 2
        settings["telepathy"] = {"on": True}
        settings["domains"]["bins.train.patience"] = 3
        settings["data"]["columns"]["mask"] = "outline"
    manifest["domains"][0]["tests"][0]["data"]["dialect"] = "excel"
    manifest["domains"][0]["colour"] = manifest["signed_by"] = "blue"
    return json.dumps(manifest).encode()


def test_every_setting_has_a_first_value():
    assert dict(flatten(FIRST_VALUES)).keys() == dict(flatten(Settings().model_dump())).keys()


def test_an_export_with_keys_from_a_newer_version_answers(exported, tmp_path):
    file = shutil.copytree(exported, tmp_path / "export") / "manifest.json"
    file.write_bytes(newer(json.loads(file.read_bytes())))
    assert Agent(home=file.parent).ask("what colour", tiny.png()).answer == "red"


def test_building_on_a_newer_release_names_the_settings_that_it_leaves_out(agent, capfd):
    registry = Registry(Home(agent.home), "default")
    stored = json.loads(registry.release(2).manifest.dump()["manifest.json"])
    digest = registry.artifacts.write({"manifest.json": newer(stored)})
    with registry.mlflow() as client:
        client.set_model_version_tag("default", "2", MANIFEST_TAG, digest)
    assert Agent(home=agent.home, progress=True).reroute().evaluation.matrix[-1] == [100, 100]
    keys = "data.columns.mask, data.dialect, domains.bins.train.patience, router.temperature"
    assert f"{keys}, telepathy." in capfd.readouterr().err


@pytest.fixture
def other_default(monkeypatch):
    monkeypatch.setattr(TrainSettings.model_fields["clip"], "default", 7.0)
    for model in (TrainSettings, Settings, Manifest):
        model.model_rebuild(force=True)
    assert TrainSettings().clip == 7
    yield
    monkeypatch.undo()
    for model in (TrainSettings, Settings, Manifest):
        model.model_rebuild(force=True)


def test_a_new_default_changes_neither_stored_settings_nor_a_fingerprint(exported, other_default):
    stored = json.loads((exported / "manifest.json").read_bytes())
    del stored["settings"]["train"]["clip"]  # As if the setting were newer than the release.
    settings = Manifest.load({"manifest.json": json.dumps(stored).encode()}).settings
    assert settings.train.clip == 1 and "clip" not in expert_recipe(settings)["train"]
