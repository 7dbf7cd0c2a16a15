"""The files that start a cluster, read by Ray's own code."""

import shlex

import boto3
import pytest
import yaml
from moto import mock_aws
from ray.autoscaler._private.aws.config import bootstrap_aws
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.serving.application import Arguments
from tests.cluster.loopback import ROOT


def read(name):
    return yaml.safe_load((ROOT / name).read_text())


def test_the_launchers_file_is_valid_and_declares_its_workers():
    config = prepare_config(read("cluster.yaml"))
    validate_config(config)
    cpu, gpu = (config["available_node_types"][kind] for kind in ("cpu", "gpu"))
    assert config["max_workers"] == cpu["max_workers"] + gpu["max_workers"]
    cpus = cpu["max_workers"] * cpu["resources"]["CPU"]
    gpus = gpu["max_workers"] * gpu["resources"]["GPU"]
    for role in ("head", "worker"):
        command = config[f"{role}_start_ray_commands"][-1]
        assert f"CFR_MAX_CPUS={cpus}; CFR_MAX_GPUS={gpus};" in command
    assert config["auth_mode"] == "token" and "0.0.0.0" not in str(config)


@mock_aws
def test_the_launcher_opens_no_port_and_keeps_our_machine_image(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ec2 = boto3.resource("ec2", region_name="us-west-2")
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")
    group = vpc.create_security_group(GroupName="own", Description="own")
    subnet = vpc.create_subnet(CidrBlock="10.0.0.0/24")
    text = (ROOT / "cluster.yaml").read_text()
    text = text.replace("YOUR_SECURITY_GROUP", group.id).replace("YOUR_SUBNET", subnet.id)
    config = bootstrap_aws(prepare_config(yaml.safe_load(text)))
    for node in config["available_node_types"].values():
        assert node["node_config"]["SecurityGroupIds"] == [group.id]
        # Ray puts in an image of its own where a node type names none.
        assert node["node_config"]["ImageId"].startswith("resolve:ssm:/aws/service/deeplearning/")
    assert "0.0.0.0/0" not in str([each.ip_permissions for each in ec2.security_groups.all()])


@pytest.mark.parametrize(
    ("name", "key"), [("rayjob", "rayClusterSpec"), ("rayservice", "rayClusterConfig")]
)
def test_kuberays_files_agree_with_the_image_and_declare_their_workers(name, key):
    cluster = read(f"kuberay/{name}.yaml")["spec"][key]
    version = cluster["rayVersion"]
    assert f"\nray=={version}\n" in (ROOT / "constraints.txt").read_text()
    assert f"FROM rayproject/ray:{version}-" in (ROOT / "Dockerfile").read_text()
    groups = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    head, cpu, gpu = (
        group["template"]["spec"]["containers"][0]
        for group in (cluster["headGroupSpec"], groups["cpu"], groups["gpu"])
    )
    cpus = groups["cpu"]["maxReplicas"] * int(cpu["resources"]["limits"]["cpu"])
    gpus = groups["gpu"]["maxReplicas"] * gpu["resources"]["limits"]["nvidia.com/gpu"]
    for container in (head, cpu, gpu):
        assert {"name": "CFR_MAX_CPUS", "value": str(cpus)} in container["env"]
        assert {"name": "CFR_MAX_GPUS", "value": str(gpus)} in container["env"]


def test_kuberays_job_and_service_are_ones_that_we_take():
    words = shlex.split(read("kuberay/rayjob.yaml")["spec"]["entrypoint"])
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    assert RequestedSettings.of(flags["--config"], dict([flags["--set"].split("=")])).overrides
    config = yaml.safe_load(read("kuberay/rayservice.yaml")["spec"]["serveConfigV2"])
    (application,) = ServeDeploySchema(**config).applications
    assert application.import_path == read("serve/config.yaml")["applications"][0]["import_path"]
    assert Arguments(**application.args).release == "champion"
