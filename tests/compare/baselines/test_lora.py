from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy.special import softmax
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity

from cfr_ray.compare.baselines.base import Part, route_to
from cfr_ray.compare.baselines.lora import cl_moe, moelora, o_lora, sefe
from cfr_ray.compare.baselines.lora.adapters import Adapter
from cfr_ray.data.weights import Weights
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.methods.base import TrainingData
from tests import tiny

CPU, RANK = torch.device("cpu"), tiny.SMALL["expert.rank"]


@pytest.fixture(scope="module")
def bench(bench_on, llava, domains):
    settings = {**tiny.LASTING, **tiny.TRAINING, "train.epochs": 3, "train.deepspeed": False}
    return bench_on(
        [domains["bins"], domains["colour"]], "cpu", settings | {"backbone.model": llava}
    )


def layers_of(weights):
    return Adapter.load(weights.read()).layers


def old_and_new(baseline):
    """Per layer, the first domain's A and B, and the second's."""
    return [
        ((down[:RANK], up[:, :RANK]), (down[RANK:], up[:, RANK:]))
        for down, up in layers_of(baseline.experts["1"]).values()
    ]


def training_features(bench, view):
    return [bench.data.training_split(name).features()[view] for name in bench.names]


def cosines(bench, view):
    means = [each.mean(0) for each in training_features(bench, view)]
    return cosine_similarity(bench.test_rows("bins").held_out.features[view], means)


def shares(bench, baseline):
    routes = baseline.choose(1, bench.test_rows("bins").held_out)
    return np.array([[route.shares.get(name, 0) for name in bench.names] for route in routes])


def test_o_loras_subspaces_are_more_orthogonal_with_its_loss(bench, monkeypatch):
    def overlap(baseline):
        return sum((old[0] @ new[0].T).square().sum() for old, new in old_and_new(baseline))

    with_loss = bench.build("o-lora")
    monkeypatch.setattr(o_lora, "WEIGHT", 0.0)
    assert overlap(with_loss) < overlap(bench.build("o-lora", afresh=True)) / 10
    first = layers_of(with_loss.experts["0"]).values()
    for (old, _), (down, up) in zip(old_and_new(with_loss), first, strict=True):
        assert torch.equal(old[0], down) and torch.equal(old[1], up)


def test_a_lora_trains_on_the_sum_that_then_answers(bench):
    first, rows = bench.build("o-lora").experts["0"], bench.data.encoded(Part("colour"))
    given = bench.settings, TrainingData(rows, True, first), CPU, torch.float32
    stacked = o_lora.OrthogonalLora([first], 1.0, bench.model.method, *given).eval()
    for layer in stacked.layers.values():
        torch.nn.init.normal_(layer.lora_B.default.weight)
    files = Adapter.summed([*map(Adapter.load, (first.read(), stacked.export()["expert"]))]).dump()
    summed = TrainingData(rows, True, Weights("sum", files.copy))
    by_peft = bench.model.method.trainable(bench.settings, summed, CPU, torch.float32)
    batch = [rows.read(row).tensors for row in range(3)]
    assert stacked(batch).item() == pytest.approx(by_peft(batch).item(), rel=1e-4)


def test_sefe_spares_the_key_elements_of_earlier_updates(bench, monkeypatch):
    def at_keys(baseline):
        changes = []
        for old, new in old_and_new(baseline):
            sizes = (old[1] @ old[0]).abs()
            changes.append((new[1] @ new[0])[sizes >= sizes.quantile(0.98)].abs().mean())
        return np.mean(changes)

    with_loss = bench.build("sefe")
    monkeypatch.setattr(sefe, "WEIGHT", 0.0)
    assert at_keys(with_loss) < at_keys(bench.build("sefe", afresh=True)) / 5


def test_sefe_rewrites_some_rows_in_other_styles_and_keeps_them_true(bench):
    plain, *styled = parts = sefe.diversified(bench.experiment("sefe"), "colour")
    assert sorted(at for part in parts for at in part.positions) == list(range(24))
    assert len(plain.positions) == 22
    for sample in bench.data.training_rows("colour"):
        asked, chosen = (part.form.rewrite("colour", sample) for part in styled)
        assert asked.answers == ("Yes" if f'"{sample.answers[0]}"' in asked.question else "No",)
        assert f"{chosen.answers[0]}. {sample.answers[0]}\n" in chosen.question


def test_moelora_weights_its_experts_by_token_in_training_and_answering_alike(bench):
    expert, rows = bench.build("moelora").experts["1"], bench.data.encoded(Part("colour"))
    given = bench.settings, TrainingData(rows, True, expert), CPU, torch.float32
    model, in_training, readout = moelora.GatedLora(bench.model.method, *given), [], {}
    name, row = list(model.layers)[-1], rows.read(0)
    model.layers[name].register_forward_pre_hook(lambda _, given: in_training.append(given[0]))
    model([row.tensors])
    moelora.generate(bench.model, expert.read(), [row], 1, lambda n, w: readout.update({n: w}) or w)
    # The last layer's input has been through all the gated layers before it.
    expected = (in_training[0] @ model.gates[-1].T).softmax(-1)[:, : readout[name].shape[1]]
    torch.testing.assert_close(readout[name], expected, atol=1e-3, rtol=0)
    assert expected[0].std(0).max() > 0.05
    assert bench.measure("moelora").matrix[1][1] > 60


def test_moelora_with_even_gates_is_a_plain_lora(bench):
    expert, rows = bench.build("moelora").experts["1"], bench.test_rows("colour").answers.rows()
    rows, plain = [*map(rows.read, range(9))], Adapter.load(expert.read())
    experts = ExpertSet(0, None, {"plain": Weights("plain", plain.dump)}, 4)
    bench.model.engine.run(asked := [Request(r, experts, route=route_to("plain")) for r in rows])
    even = moelora.generate(bench.model, expert.read(), rows, 4, lambda _, w: w * 0 + 1 / RANK)
    assert even == [request.generation.text for request in asked]


def test_cl_moe_keeps_more_of_the_experts_that_earlier_domains_rely_on(bench):
    earlier, new = torch.tensor([[0.4, 0.4, 0.1, 0.1]]), torch.tensor([0.1, 0.4, 0.4, 0.1])
    assert cl_moe.momentum(earlier, new).tolist() == pytest.approx([0.7, 0.5, 0.3, 0.5])
    experts, tuned = bench.build("cl-moe").experts, layers_of(bench.build("moelora").experts["1"])
    old, merged = layers_of(experts["bins 0"]), layers_of(experts["bins 1"])
    bins, colour = (
        safetensors.torch.load(experts[f"{name} 1"].read()[cl_moe.TASKS_FILE])
        for name in bench.names
    )
    seen = set()
    for name, (_, up) in merged.items():
        kept = cl_moe.momentum(bins[name][None], colour[name])
        torch.testing.assert_close(up, kept * old[name][1] + (1 - kept) * tuned[name][1])
        seen.update(kept.mul(10).round().tolist())
    assert seen == {3, 5, 7}
    assert bench.measure("cl-moe").matrix[0][0] > 60


def test_hide_adds_up_the_lower_blocks_and_weights_the_top_one(bench):
    baseline, own = bench.build("hide"), [*map(layers_of, bench.build("oracle").experts.values())]
    below, top = layers_of(baseline.experts["bins 1"]), layers_of(baseline.experts["bins"])
    assert top.keys() == {name for name in own[0] if ".layers.1." in name} == own[0].keys() - below
    for name, (down, up) in below.items():
        torch.testing.assert_close(up @ down, sum(each[name][1] @ each[name][0] for each in own))
    expected = softmax((cosines(bench, "image") + cosines(bench, "text")) / 2 / 0.1, 1)
    assert shares(bench, baseline) == pytest.approx(expected, abs=0.006)
    assert bench.measure("hide").matrix[0] == bench.measure("oracle").matrix[0]


def test_disco_weights_whole_loras_by_the_questions_cosine(bench):
    baseline, own = bench.build("disco"), bench.build("oracle").experts
    assert baseline.experts == own
    expected = softmax(cosines(bench, "text") / 0.05, 1)
    assert shares(bench, baseline) == pytest.approx(expected, abs=0.006)
    replayed = bench.build("disco+replay").experts
    assert (replayed["bins"], replayed["colour"] == own["colour"]) == (own["bins"], False)


def test_mr_loras_tuned_router_beats_the_same_prompt_untuned(bench):
    assert bench.measure("mr-lora").routing == 100 > bench.measure("prompted").routing


@pytest.mark.parametrize("method", ["o-lora", "moelora", "cl-moe", "sefe"])
def test_replay_keeps_the_first_domain(bench, method):
    without, replayed = bench.measure(method), bench.measure(f"{method}+replay")
    assert replayed.matrix[0] == without.matrix[0] and replayed.matrix[1][0] > without.matrix[1][0]
    assert replayed.title == f"{without.title}, with replay"


def test_each_solver_reads_only_its_own_views(bench):
    rows = bench.test_rows("bins").held_out
    chance, targets = np.random.default_rng(0), np.eye(2).repeat(24, 0)
    noise = {view: chance.normal(size=each.shape) for view, each in rows.features.items()}

    def chosen(method, views):
        changed = replace(rows, features=rows.features | {view: noise[view] for view in views})
        return [route.expert for route in bench.build(method).choose(1, changed)]

    assert chosen("gaussian-prompt", ["text", "image"]) == ["bins"] * 9
    assert chosen("gaussian-views", ["prompt"]) == ["bins"] * 9
    assert "colour" in chosen("gaussian-prompt", ["prompt"])
    assert "colour" in chosen("gaussian-views", ["text", "image"])
    ridge = Ridge(0.1, fit_intercept=False)
    scores = sum(
        ridge.fit(np.vstack(training_features(bench, view)), targets).predict(noise[view])
        for view in ("text", "image")
    )
    assert chosen("ridge-views", noise) == [bench.names[best] for best in scores.argmax(1)]
