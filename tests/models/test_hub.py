"""Pinning and loading, against a mock of the hub on loopback."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants
from huggingface_hub._local_folder import write_download_metadata
from huggingface_hub.hf_api import api

from cfr_ray import Agent, SettingsError
from cfr_ray.config.settings import BackboneSettings
from cfr_ray.models.hub import ModelSource, pin, pretrained
from tests import talk, tiny

COMMIT = "0123456789" * 4
REFUSALS = {
    "gated": (401, "GatedRepo"),
    "misspelt": (401, "RepoNotFound"),
    "other-revision": (404, "RevisionNotFound"),
    "forbidden": (403, ""),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = REFUSALS[self.path.partition("acme/")[2].partition("/")[0]]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        # These clients keep the address that they were made with, which later tests would inherit.
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)
        monkeypatch.setattr(api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gated", "it is gated: .* HF_TOKEN"),
        ("misspelt", "check the spelling"),
        ("other-revision", "no such revision"),
        ("forbidden", "403 Forbidden: check HF_TOKEN"),
    ],
)
def test_a_refusal_keeps_its_reason(name, reason):
    with pytest.raises(SettingsError, match=reason):
        pin(BackboneSettings(model=f"acme/{name}"))


def test_offline_is_named_also_through_transformers(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    backbone = BackboneSettings(model="acme/gated")
    with pytest.raises(SettingsError, match="HF_HUB_OFFLINE is set"):
        pin(backbone)
    with pytest.raises(SettingsError, match="HF_HUB_OFFLINE is set"):
        pretrained(transformers.AutoConfig, backbone)


def test_a_copy_gives_its_own_commit_and_an_empty_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CFR_BACKBONE_FOLDER", str(tmp_path))
    backbone = BackboneSettings(model="acme/gated")
    with pytest.raises(SettingsError, match=r"gated.*CFR_BACKBONE_FOLDER: .* no config\.json"):
        pin(backbone)
    write_download_metadata(tmp_path, "config.json", COMMIT, "etag")  # As `hf download` does.
    assert pin(backbone) == BackboneSettings(model="acme/gated", revision=COMMIT)
    other = BackboneSettings(model="acme/gated", revision=COMMIT[::-1])
    with pytest.raises(SettingsError, match=f"holds commit {COMMIT}.*--revision {COMMIT[::-1]}"):
        pretrained(transformers.AutoConfig, other)


def test_a_first_learn_needs_only_the_copies(chat_model, vit, tmp_path, monkeypatch):
    monkeypatch.setenv("CFR_TEXT_EMBEDDER_FOLDER", str(chat_model))
    monkeypatch.setenv("CFR_IMAGE_EMBEDDER_FOLDER", str(vit))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("CFR_BACKBONE_FOLDER", str(shutil.copytree(chat_model, tmp_path / "copy")))
    agent = Agent(home=tmp_path / "home")
    settings = {"backbone.model": "acme/gated", **tiny.SMALL, "train.max_steps": 1}
    settings |= {"train.deepspeed": False, "expert.kind": "lora"}
    agent.learn({"bank": talk.rows("bank")[:8]}, config="cpu", overrides=settings)
    assert agent.ask("I forgot my PIN", max_tokens=1).expert == "bank"


def learn_head(agent, chat_model, **overrides):
    settings = {"backbone.model": chat_model, "expert.kind": "head"} | overrides
    return agent.learn({"bank": talk.rows("bank")}, config="cpu-text", overrides=settings)


def test_with_no_hub_a_first_learn_stores_nothing_and_a_copy_of_the_embedder_will_do(
    chat_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    agent = Agent(home=tmp_path / "home")
    with pytest.raises(SettingsError, match=r"(?s)Try again.*CFR_TEXT_EMBEDDER_FOLDER.*=null"):
        learn_head(agent, chat_model)
    monkeypatch.setenv("CFR_TEXT_EMBEDDER_FOLDER", str(chat_model))
    assert learn_head(agent, chat_model).release == 1
    assert agent.ask("I forgot my PIN", expert="bank").release == 1
    other = tiny.save_chat_model(tmp_path / "other", "Qwen2Config")
    monkeypatch.setenv("CFR_TEXT_EMBEDDER_FOLDER", str(other))
    with pytest.raises(SettingsError, match="CFR_TEXT_EMBEDDER_FOLDER: the weights in"):
        Agent(home=agent.home).ask("I forgot my PIN")


def test_a_cached_embedder_works_offline_and_its_branch_may_be_named_again(
    chat_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    asked = []
    monkeypatch.setattr(Hub, "log_message", lambda request, *_: asked.append(request.path))
    monkeypatch.setitem(REFUSALS, "text", (404, "EntryNotFound"))
    cached = Path(constants.HF_HUB_CACHE, "models--acme--text")
    shutil.copytree(chat_model, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/v1").write_text(COMMIT)
    agent = Agent(home=tmp_path / "home")
    named = {"text_embedder": "acme/text", "text_embedder_revision": "v1"}
    assert learn_head(agent, chat_model, router=named).learned == ["bank"]
    assert learn_head(agent, chat_model, router=named).learned == []
    with pytest.raises(SettingsError, match=f"this agent uses {COMMIT}"):
        learn_head(agent, chat_model, router=named | {"text_embedder_revision": "v2"})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    Agent(home=agent.home).ask("I forgot my PIN", expert="bank")
    assert asked == []


@pytest.mark.parametrize(
    ("offered", "fetched"),
    [
        (["model-1.safetensors", "consolidated.safetensors", "pytorch_model.bin"], 1),
        (["pytorch_model-1.bin", "pytorch_model-2.bin", "training_args.bin"], 2),
    ],
)
def test_only_the_weights_that_transformers_reads_are_downloaded_ahead(
    offered, fetched, monkeypatch, tmp_path
):
    def download(model, revision, allow_patterns):
        assert (model, revision) == ("acme/model", COMMIT)
        for name in huggingface_hub.utils.filter_repo_objects(
            offered, allow_patterns=allow_patterns
        ):
            (snapshot / name).touch()
        return str(snapshot)

    (snapshot := tmp_path / "snapshot").mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    backbone = BackboneSettings(model="acme/model", revision=COMMIT)
    ModelSource.of_backbone(backbone).download_weights()
    assert sorted(file.name for file in snapshot.iterdir()) == offered[:fetched]


def test_a_download_ahead_that_the_hub_refuses_leaves_the_error_to_loading():
    backbone = BackboneSettings(model="acme/gated", revision=COMMIT)
    ModelSource.of_backbone(backbone).download_weights()
    with pytest.raises(SettingsError, match="cannot load acme/gated"):
        pretrained(transformers.AutoModel, backbone)
