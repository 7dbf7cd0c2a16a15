"""Jobs on a cluster with no shared disk, while its parts are killed."""

import json
import time
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import yaml
from sklearn.linear_model import Ridge

from cfr_ray import Agent
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.registry.tracking import loss_curve
from cfr_ray.routing.moments import load_moments
from tests import tiny
from tests.cluster.loopback import ROOT, Loopback, answers
from tests.plain import Plain
from tests.processes import beyond_loopback, free_port, wait_until

pytestmark = pytest.mark.cluster

HOLD_THE_LOCK = """
import signal
from cfr_ray.runtime.locks import changing
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry

with changing(Registry(Home.find(), "default")):
    print("holding", flush=True)
    signal.pause()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Loopback(tmp_path_factory.mktemp("cluster")) as cluster:
        (cluster.project / "hold.py").write_text(HOLD_THE_LOCK)
        cluster.start()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", cluster.tracking)
            patch.setenv("XDG_CACHE_HOME", str(cluster.folder / "caches"))
            yield cluster


@pytest.fixture(scope="module")
def learn(cluster, llava, domains):
    uris = {name: cluster.upload(folder) for name, folder in domains.items()}
    settings = {
        "backbone.model": llava,
        "cache.dir": cluster.uri("cache"),
        "cache.max_gb": 5e-6,
        "router.kind": "ridge",
        "review.margin": 100,
        "train.checkpoint_minutes": 0,
        "train.batch_size": 12,
        **tiny.LASTING,
        **tiny.TRAINING,
    }
    own = {
        "bins": {"workers": 2},
        "colour": {"deepspeed": False},
        "mixed": {"deepspeed": False, "epochs": 16},
    }

    def submit(*names):
        flags = [f"--set={k}={'null' if v is None else v}" for k, v in settings.items()]
        flags += [f"--set=domains.{n}.train.{k}={v}" for n in names for k, v in own[n].items()]
        return cluster.submit("jobs/learn.py", *(f"{n}={uris[n]}" for n in names), *flags)

    return submit


class Checkpoints:
    """The steps of each domain's newest checkpoint, as seen from outside."""

    def __init__(self, cluster):
        self._cluster, self.seen = cluster, defaultdict(list)

    def look(self):
        newest = {}
        for path in sorted(self._cluster.files("cache")):
            if path.endswith("losses.json"):
                # It may be replaced between the requests for its size and for its bytes.
                with (
                    suppress(OSError, ValueError),
                    self._cluster.bucket.open_input_stream(path) as file,
                ):
                    newest[path.split("/")[5]] = len(json.loads(file.read()))
        for name, steps in newest.items():
            self.seen[name].append(steps)
        return newest

    def until(self, job, condition):
        wait_until(lambda: condition(self.look()) or job.process.poll() is not None, 900, 0.4)
        assert job.process.poll() in (None, 0), job.out.read_text()

    def until_further(self, job, name):
        """Wait for two more steps, since one may have been on its way."""
        steps = self.look().get(name, 0)
        self.until(job, lambda newest: newest.get(name, 0) > steps + 1)


def kill(processes):
    assert processes
    for process in processes:
        process.kill()


@pytest.fixture(scope="module")
def battered(cluster, learn):
    """One job that meets every fault in turn."""
    job, checkpoints, killed_at = learn("bins"), Checkpoints(cluster), {}
    for actor, when in (
        ("MapBatches(Encoder)", "MapBatches(Encoder)).submit"),
        ("RouterActor", "RouterActor"),
    ):
        wait_until(lambda when=when: cluster.named(when) or job.process.poll() is not None, 600)
        assert job.process.poll() is None, job.out.read_text()
        kill(cluster.named(actor))
    checkpoints.until_further(job, "bins")
    spread = [len(node.named("RayTrainWorker")) for node in cluster.workers]
    killed_at["worker"] = checkpoints.look()["bins"]
    kill(cluster.named("RayTrainWorker")[:1])
    checkpoints.until_further(job, "bins")
    killed_at["node"] = checkpoints.look()["bins"]
    cluster.workers.pop(0).kill()
    cluster.add_worker()  # As an autoscaler would.
    cluster.mlflow.kill()
    checkpoints.until(job, lambda _: "training: done" in job.out.read_text())
    time.sleep(3)
    waited = job.process.poll() is None
    cluster.start_mlflow()
    assert job.process.wait(600) == 0, job.out.read_text()
    registry = Registry(Home.find(), "default")
    return SimpleNamespace(
        log=job.out.read_text(),
        steps=checkpoints.seen["bins"],
        killed_at=killed_at,
        spread=spread,
        waited=waited,
        registry=registry,
        release=registry.release(1),
    )


def plain_features(llava, folder):
    plain = Plain(llava)
    return np.array([plain.feature(*row) for row in tiny.asked(folder, "train")], np.float64)


def test_a_killed_encoder_or_router_actor_counts_no_row_twice(battered, llava, domains):
    release, features = battered.release, plain_features(llava, domains["bins"])
    moments = load_moments(release.artifacts.read(release.manifest.domains[0].moments, ""))
    assert moments["prompt"].count == 24
    np.testing.assert_allclose(moments["prompt"].gram, features.T @ features, atol=1e-3)


@pytest.mark.parametrize("killed", ["worker", "node"])
def test_training_on_two_nodes_resumes_from_its_checkpoint(battered, killed):
    assert battered.spread == [1, 1] and 1 < battered.killed_at[killed] < 14
    assert battered.steps == sorted(battered.steps)
    losses = loss_curve(battered.registry, battered.release.manifest.domains[0].expert)
    assert len(losses) == 16 and losses[-1] < losses[0] / 3


def test_an_mlflow_outage_loses_no_expert(battered):
    assert battered.waited and "Release 1 is the champion" in battered.log
    assert "Downloading artifacts" not in battered.log


def test_the_cache_is_estimated_and_bounded_and_then_goes(battered, cluster):
    assert "need about 8.45e-06 GB of cache. Those beyond 5e-06 GB" in battered.log
    assert cluster.files("cache") == []


def test_a_killed_job_goes_on_side_by_side_and_waits_for_another_jobs_lock(
    battered, cluster, learn, llava, domains
):
    names, checkpoints = ["bins", "colour", "mixed"], Checkpoints(cluster)
    job = learn(*names)
    checkpoints.until(job, lambda newest: min(newest.get(name, 0) for name in names[1:]) > 1)
    assert len(cluster.named("RayTrainWorker")) == 2
    kill(cluster.head.named("jobs/learn.py"))
    assert job.process.wait(120) != 0
    wait_until(lambda: not cluster.named("RayTrainWorker"))
    assert min(checkpoints.look().values()) < 14

    holder = cluster.submit("hold.py", options=["--entrypoint-num-cpus=0.1"])
    wait_until(lambda: "holding" in holder.out.read_text())
    assert not cluster.head.named("hold.py")  # So no file lock can be what holds the other job.
    job = learn(*names)
    checkpoints.until(job, lambda _: "training: done" in job.out.read_text())
    time.sleep(10)
    assert "Solving" not in job.out.read_text()
    kill(cluster.named("hold.py"))
    assert job.process.wait(600) == 0, job.out.read_text()
    assert "bins: already learned" in job.out.read_text()
    assert all(steps == sorted(steps) for steps in checkpoints.seen.values())

    assert [domain.name for domain in Agent().status().domains] == names
    features = [plain_features(llava, domains[name]) for name in names]
    targets = np.eye(3).repeat([len(each) for each in features], 0)
    ridge = Ridge(0.1, fit_intercept=False).fit(np.vstack(features), targets)
    weights = battered.registry.release("champion").expert_set().router.arrays["weights"]
    np.testing.assert_allclose(weights, ridge.coef_.T, atol=1e-3)
    assert cluster.files("cache") == []
    assert all(beyond_loopback(n.sockets()) == set() for n in (cluster.head, *cluster.workers))


def test_what_the_cluster_can_never_give_is_refused(battered, cluster):
    flags = ["--set=cluster.gpus_per_worker=1", f"--out={cluster.uri('out.jsonl')}"]
    greedy = cluster.submit("jobs/predict.py", cluster.uri("bins"), *flags)
    homeless = cluster.submit("jobs/learn.py", cluster.uri("bins"), tracking=False)
    assert greedy.process.wait(300) != 0 and homeless.process.wait(300) != 0
    assert "need 1 GPU(s), and the cluster has 0" in greedy.out.read_text()
    assert "temporary working directory" in homeless.out.read_text()


def test_serve_deploy_answers_from_the_tracking_server(battered, cluster):
    config, port = yaml.safe_load((ROOT / "serve/config.yaml").read_text()), free_port()
    config["http_options"]["port"], config["proxy_location"] = port, "HeadOnly"
    config["applications"][0]["runtime_env"] = {
        "env_vars": {"MLFLOW_TRACKING_URI": cluster.tracking}
    }
    (cluster.folder / "serve.yaml").write_text(yaml.safe_dump(config))
    command = ["-c", "from ray.serve.scripts import cli; cli()", "deploy", "serve.yaml"]
    assert cluster.run([*command, f"--address={cluster.dashboard}"]).process.wait(300) == 0
    wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"), 300, 0.5)
    assert answers(f"http://127.0.0.1:{port}/-/healthz")  # The other half of KubeRay's probe.
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
    reply = client.chat.completions.create(
        model="auto", messages=tiny.user("which bin is this", tiny.png())
    )
    expected = Agent().ask("which bin is this", tiny.png())
    assert (reply.cfr["expert"], reply.choices[0].message.content) == ("bins", expected.answer)
    assert Agent().gc(keep=0).artifacts_deleted > 0
