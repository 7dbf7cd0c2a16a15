"""What work asks of a cluster that has only its head, and which node Ray's autoscaler then starts.

Ray is replaced by a list of nodes. The autoscaler's scheduler is Ray's own, and reads our files.
"""

import re
from types import SimpleNamespace

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil

from cfr_ray import Agent, Settings
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.runtime import executors, resources
from cfr_ray.runtime.executor import Size
from cfr_ray.runtime.in_process import InProcess
from cfr_ray.runtime.on_ray import OnRay
from cfr_ray.runtime.resources import TOKEN_CPUS, Workers
from cfr_ray.serving.application import bind
from tests import talk
from tests.cluster.loopback import ROOT

FILES = ["cluster.yaml", "kuberay/rayjob.yaml", "kuberay/rayservice.yaml"]
GPU_NODE, CPU_NODE = {"CPU": 8, "GPU": 1}, {"CPU": 8}


class Cluster:
    """The head of a cluster file, and the workers in `nodes`. This process runs on the last."""

    def __init__(self, name, patch):
        text, self.nodes = (ROOT / name).read_text(), [{}]
        self._config = yaml.safe_load(text)
        if spec := self._config.get("spec"):
            spec = spec.get("rayClusterSpec") or spec["rayClusterConfig"]
            resource = {"metadata": {"name": "cfr", "namespace": "cfr"}, "spec": spec}
            self._config = _derive_autoscaling_config_from_ray_cr(resource)
        for variable, value in re.findall(r'(CFR_MAX_[CG]PUS)(?:=|, value: ")(\d+)', text):
            patch.setenv(variable, value)
        ray = SimpleNamespace(
            cluster_resources=self._total,
            available_resources=self._total,
            nodes=lambda: [
                {"NodeID": number, "Alive": True, "Resources": node}
                for number, node in enumerate(self.nodes)
            ],
            get_runtime_context=lambda: SimpleNamespace(get_node_id=lambda: len(self.nodes) - 1),
        )
        patch.setattr(resources, "ray", ray)
        patch.setattr(resources, "is_private", lambda: False)
        patch.setattr("cfr_ray.serving.application.is_private", lambda: False)

    def _total(self):
        return {kind: sum(node.get(kind, 0) for node in self.nodes) for kind in ("CPU", "GPU")}

    def starts(self, cpus, gpus):
        """Return the workers that the autoscaler starts for one such process, by their kind."""
        kinds = {
            name: NodeTypeConfig(
                name, kind["min_workers"], kind["max_workers"], None, resources=own
            )
            for name, kind in self._config["available_node_types"].items()
            if (own := kind["resources"]).get("CPU")
        }
        wanted = {kind: amount for kind, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
        requests = ResourceRequestUtil.group_by_count([ResourceRequestUtil.make(wanted)])
        request = SchedulingRequest(True, kinds, resource_requests=requests)
        launches = ResourceDemandScheduler().schedule(request).to_launch
        return {launch.instance_type: launch.count for launch in launches}

    def starts_for_a_replica(self, agent, reference="champion", **overrides):
        release = agent._release(reference).with_settings(RequestedSettings.of(None, overrides))
        ingress = bind(agent._home, agent.name, reference, release)
        options = ingress._bound_deployment.init_args[0]._bound_deployment.ray_actor_options
        return self.starts(options["num_cpus"], options["num_gpus"])


@pytest.fixture(params=FILES)
def idle(request, monkeypatch):
    return Cluster(request.param, monkeypatch)


@pytest.fixture
def aws(monkeypatch):
    return Cluster("cluster.yaml", monkeypatch)


@pytest.fixture
def asked(monkeypatch):
    """The GPUs that each encoder and solve would ask Ray for. They run in this process."""
    gpus = []

    class Recording(InProcess):
        without_backbone = OnRay.without_backbone

        def stream(self, settings, items, *steps, local=False):
            if items:
                gpus.append(Workers.plan(settings, None, "encode.workers").gpus)
            return super().stream(settings, items, *steps, local=local)

        def submit_central(self, function, *arguments, gpu=None):
            gpus.append(float(bool(gpu)))
            return super().submit_central(function, *arguments, gpu=gpu)

    monkeypatch.setattr(executors, "new_executor", lambda here: Recording())
    return gpus


def test_a_server_with_an_upstream_starts_a_cpu_worker(idle, trained):
    upstream = {"serve.upstream": "http://127.0.0.1:1"}
    assert idle.starts_for_a_replica(trained, **upstream) == {"cpu": 1}


def test_a_server_of_heads_starts_a_gpu_worker_only_if_it_may_gain_a_lora(idle, heads):
    assert idle.starts_for_a_replica(heads, **{"expert.kind": "head"}) == {"cpu": 1}
    assert idle.starts_for_a_replica(heads, "1", **{"expert.kind": "auto"}) == {"cpu": 1}
    assert idle.starts_for_a_replica(heads, **{"expert.kind": "auto"}) == {"gpu": 1}


def test_the_backbone_starts_a_gpu_worker(idle, trained):
    encoder, trainer = Workers.plan(Settings(), None, ""), Workers.for_training(Settings())
    assert idle.starts(TOKEN_CPUS, encoder.reserved_gpus()) == {"gpu": 1}
    assert idle.starts(trainer.reserved_cpus(), trainer.gpus) == {"gpu": 1}
    assert idle.starts_for_a_replica(trained, "1") == {"gpu": 1}


@pytest.mark.parametrize(("size", "kind"), [(Size(500), "cpu"), (Size(9000, 9000), "gpu")])
def test_the_embedders_start_a_gpu_worker_only_for_many_rows(idle, size, kind):
    encoder = Workers.plan(OnRay.without_backbone(None, Settings(), size), None, "")
    assert idle.starts(TOKEN_CPUS, encoder.reserved_gpus()) == {kind: 1}


def test_learning_and_predicting_by_heads_take_no_gpu(own_heads, aws, asked):
    agent = Agent(home=own_heads.home)
    agent.predict(talk.rows("bank")[:3])
    agent.forget("bank")
    agent.learn({"bank": talk.rows("bank")}, overrides={"expert.kind": "auto"})
    assert set(asked) == {0}


def test_predicting_by_loras_takes_a_gpu(trained, aws, asked):
    Agent(home=trained.home).predict([{"question": "what colour"}])
    assert set(asked) == {1}


@pytest.mark.parametrize("cores", [8, 64])  # A pod sees all the cores of its machine.
@pytest.mark.parametrize("up", [[], [CPU_NODE], [GPU_NODE]])
@pytest.mark.parametrize(
    ("gpus", "node", "threads"),
    [(1, GPU_NODE, 4), (0.25, GPU_NODE, 2), (1, {"CPU": 8, "GPU": 4}, 2), (0, CPU_NODE, 7)],
)
def test_an_encoders_threads_follow_the_node_that_it_runs_on(
    aws, monkeypatch, cores, up, gpus, node, threads
):
    monkeypatch.setattr(resources, "cores", lambda: cores)
    aws.nodes += up
    encoders = Workers.plan(Settings(cluster={"gpus_per_worker": gpus}), None, "encode.workers")
    aws.nodes.append(node)
    assert encoders.threads() == threads
