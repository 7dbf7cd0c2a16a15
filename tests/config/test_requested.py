from importlib import resources

import pytest

from cfr_ray import Settings, SettingsError
from cfr_ray.config.files import preset_names
from cfr_ray.config.lifetimes import commands_using
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.values import flatten


def first(config=None, gpu=False, **overrides):
    requested = RequestedSettings.of(config, overrides)
    return requested.resolve(requested.for_new_agent(lambda: gpu), new=True)


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_is_valid(preset):
    assert first(preset)[0].method == ("lear" if "lear" in preset else "cf-router")


def test_the_default_preset_follows_the_hardware_and_the_method():
    assert first() == first("cpu") != first("gpu") == first(gpu=True)
    assert first(method="lear") == first("cpu-lear")
    assert first(method="lear", gpu=True) == first("gpu-lear")


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("preset", preset_names())
def test_a_presets_name_its_file_and_a_file_that_names_it_mean_the_same(preset, gpu, tmp_path):
    path = resources.files("cfr_ray.config") / "presets" / f"{preset}.yaml"
    (tmp_path / "mine.yaml").write_text(f"preset: {preset}")
    assert first(preset, gpu) == first(path, gpu) == first(tmp_path / "mine.yaml", gpu)
    assert RequestedSettings.of(preset) == RequestedSettings.of(path)
    is_exact = preset.endswith("dcl") or "lear" in preset
    assert first(preset)[0].train.min_steps == (0 if is_exact else 100)


@pytest.mark.parametrize("preset", ["gpu", "gpu-small", "gpu-internvl"])
def test_the_gpu_presets_train_the_whole_projector_and_set_no_answer_limit(preset):
    settings = first(preset)[0]
    assert (settings.expert.projector, settings.train.projector_learning_rate) == (True, 2e-5)
    assert settings.generate.max_tokens == Settings().generate.max_tokens


def test_the_review_margin_holds_for_one_call_unless_the_first_config_file_has_it(tmp_path):
    now, later = first(review={"margin": 100, "mode": "manual"})
    assert (now.review.margin, later.review.margin, later.review.mode) == (100, 5, "manual")
    now, later = RequestedSettings.of(None, {"review.margin": 50}).resolve(later)
    assert (now.review.margin, later.review.margin) == (50, 5)
    (tmp_path / "a.yaml").write_text("review.margin: 1")
    assert first(tmp_path / "a.yaml")[1].review.margin == 1


def test_learn_uses_every_setting():
    assert all("learn" in commands_using(key) for key, _ in flatten(Settings().model_dump()))


def test_a_first_call_with_a_preset_and_another_model_can_be_repeated():
    overrides = {"backbone.model": "other/model", "router.text_embedder": None}
    agent = first("cpu", **overrides)[1]
    assert RequestedSettings.of("cpu", overrides).resolve(agent) == (agent, agent)


def test_train_and_data_overrides_hold_for_one_call_and_others_persist():
    now, later = first(train={"epochs": "7"}, data={"holdout": 0.5}, router={"ridge": "1e-3"})
    assert (now.train.epochs, now.data.holdout, now.router.ridge) == (7, 0.5, 0.001)
    assert (later.train, later.data, later.router) == (
        first()[0].train,
        Settings().data,
        now.router,
    )


def test_the_first_config_file_stays_the_default_and_a_later_one_does_not(tmp_path):
    (tmp_path / "a.yaml").write_text("preset: cpu-text\ntrain: {epochs: 5}")
    (tmp_path / "b.yaml").write_text("train.epochs: 9")
    _, defaults = first(tmp_path / "a.yaml")
    assert (defaults.backbone, defaults.train.epochs) == (first("cpu-text")[0].backbone, 5)
    now, later = RequestedSettings.of(tmp_path / "b.yaml").resolve(defaults)
    assert (now.train.epochs, later) == (9, defaults)


def test_another_model_does_not_inherit_the_presets_image_size():
    assert first("cpu", backbone={"model": "other/model"})[0].backbone.image_size is None


@pytest.mark.parametrize(
    "change",
    [
        {"backbone.image_size": 512},
        {"backbone.image_size": None},
        {"backbone.revision": "some-branch"},
        {"router.image_embedder_revision": "some-branch"},
        {"router.text_embedder": None},
        {"method": "lear"},
    ],
)
def test_the_method_and_backbone_are_fixed(change):
    with pytest.raises(SettingsError, match="cfr upgrade --to NEW_AGENT --set"):
        RequestedSettings.of(None, change).resolve(first()[1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.epoch": 1}, "Did you mean train.epochs"),
        ({"train.epochs": "0"}, "train.epochs: .* greater than 0"),
        ({"train.learning_rate": "nan"}, "finite"),
        ({"domains.Med.train.epochs": "0"}, "greater than 0"),
        ({"domains.Med.expert.rank": 1}, "no such setting"),
        ({"data.encoding": "klingon"}, "no such text encoding"),
        ({"method": "lear", "router.reject_rate": 0.1}, "LEAR needs"),
        ({"lear.blocks": 2}, "lear.blocks: .* cf-router, which does not use"),
        ({"method": "lear", "expert.rank": 2}, "expert.rank: .* lear, which does not use"),
        ({"method": "lear", "domains.a.expert.kind": "lora"}, "does not use"),
        ({"preset": "gpu"}, "--config"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(SettingsError, match=message):
        first(**overrides)


def test_a_domain_has_its_own_settings_unless_the_call_sets_the_plain_key():
    def epochs(name, **overrides):
        requested = RequestedSettings.of("llava-dcl", overrides)
        return requested.for_domain(first("llava-dcl", **overrides)[0], name).train.epochs

    assert [epochs(name) for name in ("RS", "Med", "AD", "Sci", "Fin")] == [1, 3, 1, 2, 1]
    assert epochs("Med", train={"epochs": 5}) == 5
    assert epochs("Med", train={"epochs": 5}, domains={"Med": {"train": {"epochs": "7"}}}) == 7
