import pytest
import torch
from sklearn.linear_model import Ridge

from cfr_ray.compare.baselines import buffer
from cfr_ray.compare.baselines.base import Part
from cfr_ray.compare.baselines.vit import cls_er, coda_prompt, dap, der, dualprompt, l2p
from cfr_ray.compare.baselines.vit.classifier import Stage
from cfr_ray.compare.baselines.vit.moe_adapters import MixedAdapters
from cfr_ray.compare.baselines.vit.ranpac import RandomProjection
from cfr_ray.compare.baselines.vit.rows import form_of, load_vit
from tests.compare.baselines import images


@pytest.fixture(scope="module")
def bench(bench_on, vit, tmp_path_factory):
    domains = images.write_domains(tmp_path_factory.mktemp("images"))
    return bench_on(domains, "lear-vit", images.SETTINGS | {"backbone.model": vit})


def stages_of(bench, method, kind, **options):
    """Its model after the first domain, and after the second."""
    vit = load_vit(bench.settings, torch.device("cpu"))
    stored = [expert.read() for expert in bench.build(method, **options).experts.values()]
    return [kind.load(bench.settings, vit, Stage.of(files), files).eval() for files in stored]


def rows_of(bench, kind, domain, positions=None):
    rows = bench.data.encoded(Part(domain, positions, form_of(kind.encoder, bench.settings)))
    return [rows.read(row).tensors for row in range(len(rows))]


@pytest.mark.parametrize(
    "method",
    ["replay", "joint", "ranpac", "moe-adapters", "l2p", "dualprompt", "coda-prompt", "dap"],
)
def test_it_learns_the_classes_of_both_domains(bench, method):
    assert min(bench.measure(method).matrix[-1]) > 60


def test_der_holds_replayed_rows_to_their_old_logits(bench, monkeypatch):
    positions = buffer.kept_rows(bench.experiment("der++"), "bright").positions
    rows, errors = rows_of(bench, der.DarkReplay, "bright", positions), []
    for alpha, afresh in ((5.0, False), (0.0, True)):
        monkeypatch.setattr(der, "ALPHA", alpha)
        first, second = stages_of(bench, "der++", der.DarkReplay, afresh=afresh)
        errors.append((second.logits(rows) - first.logits(rows)).square().mean())
        assert len(second.kept) == len(rows)
    assert errors[0] < errors[1] / 2


def test_cls_er_answers_by_a_slow_average_and_learns_from_the_surer_one(bench):
    first, second = stages_of(bench, "cls-er", cls_er.TwoMemories)
    assert second.kept["steps"] == 24
    then, moved = first.kept["stable.1.weight"], second.net[1].weight - first.net[1].weight
    assert 0 < (second.kept["stable.1.weight"] - then).norm() < moved.norm()
    rows = rows_of(bench, cls_er.TwoMemories, "bright")
    stable, plastic = second.recalled("stable", rows), second.recalled("plastic", rows)
    assert torch.equal(second.scores(rows), stable) and not torch.equal(stable, plastic)
    right = [
        logits.softmax(1)[range(len(rows)), second.classes(rows)]
        for logits in (second.surer_logits(rows), stable, plastic)
    ]
    assert torch.equal(right[0], torch.maximum(*right[1:]))


@torch.no_grad()
def test_ranpac_in_turn_equals_one_ridge_regression_on_all_rows(bench):
    first, second = stages_of(bench, "ranpac", RandomProjection)
    assert first.ups[0].weight.any() and torch.equal(first.ups[0].weight, second.ups[0].weight)
    rows = [row for name in bench.names for row in rows_of(bench, RandomProjection, name)]
    features = second.projected(second.features(rows)).double()
    ridge = Ridge(second.kept["ridge"].item(), fit_intercept=False)
    expected = ridge.fit(features, torch.eye(6)[second.classes(rows)]).predict(features)
    assert second.scores(rows).numpy() == pytest.approx(expected, abs=1e-3)


def test_moe_adapters_freeze_the_most_used_and_pick_each_domains_router(bench):
    first, second = stages_of(bench, "moe-adapters", MixedAdapters)
    assert first.is_frozen.sum(1).tolist() == [2, 2, 2]
    moved = (torch.stack([*first.ups]) != torch.stack([*second.ups])).any(3).any(2)
    assert moved.any() and not moved[first.is_frozen].any()
    for number, name in enumerate(bench.names):
        assert set(second.domains(rows_of(bench, MixedAdapters, name)).tolist()) == {number}


def test_l2p_trains_only_the_prompts_whose_keys_are_nearest(bench):
    _, model = stages_of(bench, "l2p", l2p.PromptPool)
    (row,) = rows_of(bench, l2p.PromptPool, "faded", [0])
    model([row]).backward()
    cosines = torch.cosine_similarity(model.keys, row["query"][None])
    assert model.prompts.grad.any(2).any(1).tolist() == (cosines > cosines.median()).tolist()
    assert cosines.max() > 0.5


def test_dualprompt_shares_one_prompt_and_keeps_one_for_each_domain(bench):
    first, second = stages_of(bench, "dualprompt", dualprompt.DualPrompt)
    assert torch.equal(first.experts[0], second.experts[0])
    assert not torch.equal(second.experts[0], second.experts[1])
    assert not torch.equal(first.general, second.general)
    for number, name in enumerate(bench.names):
        chosen = second.domains(rows_of(bench, dualprompt.DualPrompt, name))
        assert (chosen == number).float().mean() > 0.6


def test_a_prefix_acts_as_further_tokens_that_ask_nothing(bench):
    model, _ = stages_of(bench, "dualprompt", dualprompt.DualPrompt)
    attention, tokens = model.blocks[0].attention, torch.randn(2, 7, model.width)
    prefix = torch.stack([attention.k_proj(tokens[:, :3]), attention.v_proj(tokens[:, :3])], 1)
    with model.prefixed({0: prefix}):
        found, _ = attention(tokens[:, 3:])
    torch.testing.assert_close(found, attention(tokens)[0][:, 3:])


def test_coda_prompt_trains_its_weighting_by_the_classes_loss_and_freezes_old_components(bench):
    first, second = stages_of(bench, "coda-prompt", coda_prompt.CodaPrompt)
    second.scores(rows_of(bench, coda_prompt.CodaPrompt, "faded")).sum().backward()
    for name in ("prompts", "keys", "attention"):
        then, now = getattr(first, name), getattr(second, name)
        assert torch.equal(then[0], now[0]) and now[1].grad.any()


def test_dap_generates_a_prompt_for_each_image_with_a_map_from_the_first_domain(bench):
    first, second = (m.generators[0] for m in stages_of(bench, "dap", dap.GeneratedPrompts))
    assert torch.equal(first.across.weight, second.across.weight)
    assert not torch.equal(first.modulation.weight, second.modulation.weight)
    rows = rows_of(bench, dap.GeneratedPrompts, "faded", [0, 23])
    one, other = second(torch.stack([row["tokens"] for row in rows]), torch.ones(2, 16))
    assert (one - other).abs().max() > 1e-3
