import pickle
import shutil

import httpx2 as httpx
import pytest
import safetensors.torch
import torch
from PIL import ImageOps
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

from cfr_ray import Agent, InputError, Settings
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Sample, question_sample
from cfr_ray.data.weights import Weights
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.runner import Generation
from cfr_ray.methods.base import TrainingData, load_method
from cfr_ray.methods.lear.expert import Expert
from cfr_ray.methods.lear.probe import fit_probe
from cfr_ray.routing.moments import Moments, stack
from cfr_ray.routing.router import Router
from tests import browser, tiny
from tests.compare.baselines import images

CPU, NO_DEEPSPEED = torch.device("cpu"), {"train.deepspeed": False}


@pytest.fixture(scope="module")
def classifier(vit, tmp_path_factory):
    """The poster's shared form. Its second domain ends on a batch of one."""
    root = tmp_path_factory.mktemp("lear")
    for split, count in (("train", 11), ("test", 3)):
        for colour in tiny.COLOURS:
            for name, label in (("bright", colour), ("faded", f"<b>{colour}</b>".replace("/", ""))):
                (folder := root / name / split / label).mkdir(parents=True)
                for number in range(count):
                    image = tiny.picture(colour, f"{split}{number}")
                    (image if name == "bright" else ImageOps.invert(image)).save(
                        folder / f"{number}.png"
                    )
    agent = Agent(home=root / "home")
    first = {
        "method": "lear",
        "backbone.model": vit,
        "lear": {"isolate": False, "blocks": 1, "width": 8},
    }
    agent.learn(root / "bright", overrides=first | NO_DEEPSPEED)
    agent.learn(root / "faded", overrides=NO_DEEPSPEED)
    return agent, root


def test_merging_keeps_every_class_and_distilling_makes_up_for_the_rest(classifier, tmp_path):
    source, root = classifier
    agent = Agent(home=shutil.copytree(source.home, tmp_path / "home"))
    data = [root / "bright", root / "faded"]
    merged = agent.merge("bright", "faded", into="both", data=data, overrides=NO_DEEPSPEED)
    assert merged.promoted and [part.after for part in merged.merged.parts] == [100, 100]
    assert agent.ask(images=tiny.png("green"), expert="faded").answer == "green"


def test_domains_are_learned_in_turn_and_old_rows_are_answered_afresh(classifier):
    agent, root = classifier
    evaluation = agent.evaluate()
    assert evaluation.matrix == [[100, None], [100, 100]]
    assert (evaluation.routing, evaluation.unanswered) == (
        {"bright": 100, "faded": 100},
        {"bright": 0, "faded": 0},
    )
    folders = [agent.export(root / f"export{n}", release=n).folder for n in (1, 2)]
    shared, expert = (
        [(root / folder / file).read_bytes() for folder in folders]
        for file in ("shared/branches.safetensors", "experts/bright/expert.safetensors")
    )
    assert shared[0] != shared[1] and expert[0] == expert[1]
    assert agent.ask(images=tiny.png("blue")).answer == "blue"
    with pytest.raises(InputError, match="exactly one"):
        agent.ask("no image")


@pytest.mark.cluster
def test_two_workers_on_ray_compare_as_one_does_in_this_process(
    vit, tmp_path, as_for_users, monkeypatch
):
    data = images.write_domains(tmp_path)

    def compared(home, **train):
        train = images.SETTINGS["train"] | {"batch_size": 7, "epochs": 1} | train
        settings = images.SETTINGS | {"backbone.model": vit, "train": train}
        found = Agent(home=home).compare(
            data,
            config="lear-vit",
            overrides=settings,
            methods="cfr-ray,dap",
            learning_rates="0.03",
        )
        (result,) = home.glob("cache/kept/*/*/shared/*/faded/result")
        branches = pickle.loads(result.read_bytes()).weights["shared"]["branches.safetensors"]
        return [each.matrix for each in found.methods], safetensors.torch.load(branches)

    matrices, branches = compared(tmp_path / "ray", workers=2, micro_batch_size=2, deepspeed=None)
    monkeypatch.setattr("cfr_ray.runtime.executors.new_executor", lambda here: here)
    expected, alone = compared(tmp_path / "alone")
    assert matrices == expected
    torch.testing.assert_close(branches, alone, atol=1e-5, rtol=0)


def test_it_is_served_by_chat_by_classify_and_on_the_page(classifier, as_for_users):
    agent, root = classifier
    with agent.serve(port=0) as url:
        chat = httpx.post(
            f"{url}/v1/chat/completions", json={"messages": tiny.user("", tiny.png())}, timeout=60
        )
        assert chat.json()["choices"][0]["message"]["content"] == "red"
        body = {"image": tiny.data_uri(tiny.png()), "top_k": 2}
        first, second = httpx.post(f"{url}/v1/classify", json=body, timeout=60).json()["labels"]
        assert first["label"] == "red" and 1 > first["probability"] > 0.5 > second["probability"]
        with browser.page_at(url) as page:
            browser.choose_image(page, (root / "faded/test/<b>red<b>/0.png").read_bytes())
            browser.ask(page)
            assert (page.inner_text("#expert"), page.inner_text("#answer")) == (
                "Expert: faded",
                "<b>red<b>",
            )
            assert page.locator("#labels .bar").count() == 3


def settings_of(vit, **lear):
    lear = {"blocks": 1, "width": 8, "probe_start": False, **lear}
    return Settings(
        method="lear", backbone={"model": str(vit)}, lear=lear, router={"reject_rate": 0}
    )


def trainable_of(settings, rows=(), labels=tuple(tiny.COLOURS), **more):
    data = TrainingData(rows, True, samples=[Sample((), answers=(x,)) for x in labels], **more)
    return load_method(settings).trainable(settings, data, CPU, torch.float32)


def encoded(runner):
    asked = [question_sample("", [Picture("i", tiny.png(colour))]) for colour in tiny.COLOURS]
    samples = [Sample(s.turns, s.images, (c,)) for s, c in zip(asked, tiny.COLOURS, strict=True)]
    return runner.encode(samples, answers=True)


def test_an_isolated_expert_carries_its_blocks_and_answers_as_it_trained(vit):
    settings = settings_of(vit, isolate=True)
    runner = load_method(settings).runner(CPU)
    rows = encoded(runner)
    trainable = trainable_of(settings)
    for weight in trainable.branches.parameters():
        weight.data += torch.randn_like(weight) / 5
    (files,) = trainable.export().values()
    runner.start([answer := Generation(rows[0], ((Weights("x", files.copy), 1.0),))])
    hidden, taps = (rows[0].tensors[key][None].clone() for key in ("hidden", "taps"))
    expected = trainable.expert(*trainable.branches(hidden), taps).softmax(1)[0]
    assert list(answer.outputs["probabilities"].values()) == pytest.approx(
        expected.tolist(), abs=1e-5
    )


def test_a_new_expert_starts_from_the_nearest_and_each_loss_counts(vit):
    nearest = Expert(64, 8, ["red", "other"], 64)
    encodings = encoded(load_method(settings_of(vit)).runner(CPU))
    rows, features, losses = (
        [row.tensors for row in encodings],
        stack([row.features for row in encodings]),
        set(),
    )
    views = {"far": features["image"] + 5, "near": features["image"]}
    moments = {name: {"image": Moments.of(each)}.copy for name, each in views.items()}
    experts = {
        "far": Weights("y", Expert(64, 8, ["red", "b"], 64).dump),
        "near": Weights("x", nearest.dump),
    }
    previous = ExpertSet(1, Router.solve(moments, settings_of(vit).router), experts, 1)
    for used in (None, "mi", "kl", "hsic"):
        weights = {f"{name}_weight": 100.0 * (name == used) for name in ("mi", "kl", "hsic")}
        torch.manual_seed(0)
        trainable = trainable_of(
            settings_of(vit, **weights), previous=previous, features=features.copy
        )
        trainable.branches.local_top.norm.bias.data += 0.1
        losses.add(trainable(rows).item())
    assert len(losses) == 4
    assert torch.equal(trainable.expert.transform.weight, nearest.transform.weight)
    assert torch.equal(trainable.expert.classifier.weight[2], nearest.classifier.weight[0])


def test_the_probe_equals_scikit_learns():
    features, classes = make_classification(60, 6, n_informative=4, n_classes=3, random_state=0)
    expected = LogisticRegression(C=1 / (2 * 0.04 * 60)).fit(features, classes)
    features, start = torch.tensor(features), torch.zeros(60, 3)
    weight, bias = fit_probe(features, torch.tensor(classes), start, 0.04, centre=True)
    found = (features @ weight.T + bias).softmax(1).numpy()
    assert found == pytest.approx(expected.predict_proba(features.numpy()), abs=2e-3)


def test_an_extended_expert_gains_a_class_and_keeps_the_old_ones(vit):
    class Rows(list):
        read = list.__getitem__

    settings = settings_of(vit, isolate=True, probe_start=True)
    runner = load_method(settings).runner(CPU)
    red, green, blue = rows = encoded(runner)
    weights = None
    for seen, labels in (([red, green], ("red", "green")), ([red, blue], ("red", "blue"))):
        trainable = trainable_of(settings, Rows(seen), labels, start=weights)
        weights = Weights(labels[1], trainable.export()["expert"].copy)
    runner.start(answers := [Generation(row, ((weights, 1.0),)) for row in rows])
    assert [answer.text for answer in answers] == ["red", "green", "blue"]


def test_a_steps_loss_and_gradient_do_not_depend_on_its_passes(vit):
    settings = settings_of(vit, kl_weight=1.0)
    encodings = encoded(load_method(settings).runner(CPU))
    rows, features = [row.tensors for row in encodings], stack([r.features for r in encodings])
    router = Router.solve({"old": {"image": Moments.of(features["image"])}.copy}, settings.router)
    old = ExpertSet(1, router, {"old": Weights("x", Expert(64, 8, ["a", "b"], 64).dump)}, 1)
    trainable = trainable_of(settings, previous=old, features=features.copy)
    for weight in trainable.branches.parameters():
        weight.data += torch.randn_like(weight) / 20

    def step(*passes):
        trainable.zero_grad()
        losses = []
        for own in passes:
            trainable.compare_with([row for at, row in enumerate(rows) if at not in own])
            losses.append(trainable([rows[at] for at in own]))
        sum(losses).backward()
        return sum(losses), [weight.grad for weight in trainable.branches.parameters()]

    torch.testing.assert_close(step([0], [2, 1]), step([0, 1, 2]), atol=1e-3, rtol=1e-3)
