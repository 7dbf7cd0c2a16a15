"""A model in a local folder is pinned by its weights."""

import os
import shlex
import shutil

import pytest

from cfr_ray import Agent, SettingsError
from cfr_ray.cli.main import run
from cfr_ray.config.settings import BackboneSettings
from cfr_ray.models import weights_digest as digests
from cfr_ray.models.hub import pin
from tests import tiny

QUICK = {"train.max_steps": 1, "train.deepspeed": False}


def change_a_weight(file):
    """The file keeps its size and its mtime."""
    before, content = file.stat(), bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_changed_weights_are_refused_and_the_advice_works(llava, domains, tmp_path, monkeypatch):
    model, home = shutil.copytree(llava, tmp_path / "model"), tmp_path / "home"
    first = {"backbone.model": model, **tiny.LASTING, **QUICK}
    Agent(home=home).learn(domains["colour"], config="cpu", overrides=first)
    Agent(home=home).promote(1)
    change_a_weight(model / "model.safetensors")
    for command in (
        lambda agent: agent.learn(domains["bins"], overrides=QUICK),
        lambda agent: agent.predict(domains["colour"]),
        lambda agent: agent.ask("what colour", tiny.png()),
    ):
        with pytest.raises(SettingsError, match=r"backbone\.model: the weights in") as refusal:
            command(Agent(home=home))
    advice = shlex.split(str(refusal.value).partition("run: cfr ")[2])
    assert run([*advice, "--home", str(home)]) == 3  # One step is too few to pass the review.
    Agent("NEW_AGENT", home).promote(1)
    assert Agent("NEW_AGENT", home).ask("what colour", tiny.png()).expert == "colour"

    monkeypatch.setenv("CFR_BACKBONE_FOLDER", str(llava))
    assert Agent(home=home).ask("what colour", tiny.png()).expert == "colour"
    with pytest.raises(SettingsError, match="CFR_BACKBONE_FOLDER: the weights in"):
        Agent("NEW_AGENT", home).ask("what colour", tiny.png())


def test_a_large_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "model").mkdir()
    (file := folder / "model.safetensors").write_bytes(bytes(2**24))
    real, hashed = digests._hash, []
    monkeypatch.setattr(digests, "_hash", lambda file: hashed.append(file) or real(file))
    before = digests.weights_digest(folder)
    digests._cached_hash.cache_clear()  # As in another process.
    assert digests.weights_digest(folder) == before
    assert hashed == [*folder.iterdir()] == [file]
    os.utime(file, (1, 1))
    assert digests.weights_digest(folder) == before
    change_a_weight(file)
    assert digests.weights_digest(folder) != before


def test_a_folder_takes_no_branch(llava):
    with pytest.raises(SettingsError, match=r"backbone\.revision: .* is a folder"):
        pin(BackboneSettings(model=str(llava), revision="main"))
