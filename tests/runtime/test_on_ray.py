"""The same work on real Ray: its results, when it starts, and stopping it."""

import json
import os
import signal
import threading

import pytest
import ray
import torch

from cfr_ray import Agent, DataError, InputError
from cfr_ray.runtime import executors
from cfr_ray.runtime.resources import Workers
from cfr_ray.runtime.router_actor import RouterActor
from tests import talk, tiny
from tests.processes import wait_until, workers_named


def workers():
    return [*workers_named("MapBatches(Encoder)"), *workers_named("RayTrainWorker")]


def test_ray_learns_what_one_process_does_and_ctrl_c_stops_its_workers(
    as_for_users, trained, llava, domains, tmp_path
):
    first = {"backbone.model": llava, **tiny.LASTING, **tiny.TRAINING}
    with Agent(home=tmp_path / "home") as agent:
        released = agent.learn(domains["bins"], domains["colour"], config="cpu", overrides=first)
        with pytest.raises(InputError, match=r"Lower train\.workers"):
            agent.learn(domains["mixed"], overrides={"train.workers": 99})
        expected = trained.status()
        assert (released.domains, released.router_sha256) == (
            expected.domains,
            expected.router_sha256,
        )
        assert released.evaluation == trained.evaluate().model_copy(update={"limits": {}})

        def interrupt():
            wait_until(lambda: list(agent.home.rglob("losses.json")), pause=0.5)
            os.kill(os.getpid(), signal.SIGUSR1)

        before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            agent.learn(
                domains["mixed"], overrides={"train.epochs": 9999, "train.checkpoint_minutes": 0.02}
            )
        signal.signal(signal.SIGUSR1, before)
        wait_until(lambda: not workers(), 20)
    wait_until(lambda: ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"], 20)
    assert not list(agent.home.glob("cache/rows/*"))


@pytest.fixture
def without_ray(stages_in_process, monkeypatch):
    """The executor that users get, which fails if it turns to Ray."""
    monkeypatch.setattr(executors, "new_executor", stages_in_process)
    monkeypatch.setattr("cfr_ray.runtime.on_ray.OnRay", lambda: pytest.fail("Ray was started"))


def test_heads_their_corrections_forget_and_reroute_start_no_ray(
    without_ray, chat_model, tmp_path, monkeypatch
):
    agent, data = Agent(home=tmp_path), {name: talk.rows(name) for name in talk.INTENTS}
    settings = {"backbone.model": chat_model, "expert.kind": "head", "data.holdout": 0.1}
    assert agent.learn(data, config="cpu-text", overrides=settings).promoted
    fix = [{"question": "freeze my plastic", "answer": data["bank"][0]["answer"]}]
    assert agent.learn({"bank": fix}, extend=True).corrections.fixed == 1
    assert agent.reroute({"router.reject_rate": 0.01}).release == 4
    assert [domain.name for domain in agent.forget("bank").domains] == ["kitchen"]
    monkeypatch.setattr("cfr_ray.runtime.executor.MOST_ROWS_HERE", 10)
    with pytest.raises(pytest.fail.Exception, match="Ray was started"):
        agent.learn({"bank": data["bank"]})


@pytest.fixture
def embedded(tmp_path):
    """Rows that hold their images, in several chunks and shards."""
    colours = list(tiny.COLOURS) * 50
    rows = [
        {"question": "what colour", "answer": colour, "image": tiny.data_uri(tiny.png(colour, n))}
        for n, colour in enumerate(colours)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "rows.jsonl", colours


def test_answers_from_ray_come_in_input_order(trained, on_ray, embedded, tmp_path):
    file, colours = embedded
    assert trained.predict(file, tmp_path / "out.jsonl").rows == 150
    lines = tiny.read_rows(tmp_path / "out.jsonl")
    assert [(line["id"], line["answer"]) for line in lines] == list(enumerate(colours, 1))


def test_the_problems_of_every_chunk_and_of_the_tokeniser_come_before_any_worker(
    agent, without_ray, embedded
):
    file, _ = embedded
    lines = file.read_text().splitlines()
    lines[2] = json.dumps({"question": "q " * 600, "answer": "a"})
    lines[70] = lines[140] = json.dumps({"question": "q", "answer": "a", "image": "gone.png"})
    file.write_text("\n".join(lines))
    with pytest.raises(DataError) as refusal:
        agent.learn(f"bins={file}")
    for text in ("row 3: too long", "row 71: image not found", "rows.jsonl row 141"):
        assert text in str(refusal.value)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_router_actor_gets_a_gpu_that_an_encoder_holds(ray_executor):
    holder = ray.remote(RouterActor).options(num_gpus=Workers(1, 1, 1, 1).reserved_gpus()).remote()
    ray.get(holder.call.remote(int))

    def where(gpu):
        return gpu, torch.ones(1, device="cuda").device.type

    assert ray_executor.submit_central(where, gpu=True).result() == (True, "cuda")
