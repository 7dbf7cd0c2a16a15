"""The real `ray job submit`, on a loopback cluster, with a real `mlflow server`."""

import json
import shutil
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

from cfr_ray import Agent
from cfr_ray.cluster import private_environment
from tests import tiny
from tests.plain import Plain
from tests.processes import beyond_loopback, free_port, started, wait_until

ROOT = Path(__file__).parents[1]
RAY = ["-m", "ray.scripts.scripts"]


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


def test_a_job_learns_into_a_tracking_server(llava, domains, tmp_path, monkeypatch):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "jobs", project / "jobs")
    shutil.copytree(domains["bins"], project / "bins")
    dashboard, port = free_port(), free_port()
    tracking = f"http://127.0.0.1:{port}"
    server = ["-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    server += ["--backend-store-uri=sqlite:///server.db"]
    start = [*RAY, "start", "--head", "--block", "--num-cpus=4", "--node-ip-address=127.0.0.1"]
    start += [
        f"--port={free_port()}",
        f"--dashboard-port={dashboard}",
        "--dashboard-host=127.0.0.1",
    ]
    start += [f"--dashboard-agent-listen-port={free_port()}", "--disable-usage-stats"]
    shared = {"MLFLOW_DISABLE_TELEMETRY": "true", "XDG_CACHE_HOME": str(tmp_path / "caches")}
    with (
        private_environment() as private,
        started(server, tmp_path, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", **shared),
        started(start, tmp_path, PYTHONUNBUFFERED="1", **private, **shared) as head,
    ):
        wait_until(
            lambda: answers(f"{tracking}/health") and "runtime started" in head.out.read_text()
        )

        def submit(*arguments, **variables):
            command = [*RAY, "job", "submit", "--working-dir", project]
            command += [f"--address=http://127.0.0.1:{dashboard}"]
            command += ["--runtime-env-json", json.dumps({"env_vars": variables}), "--"]
            with started([*command, sys.executable, *arguments], tmp_path, **private) as job:
                return job.process.wait(600), job.out.read_text()

        status, log = submit("jobs/learn.py", "bins")
        assert status != 0 and "temporary working directory" in log
        settings = [
            f"--set={key}={value}"
            for key, value in {"backbone.model": llava, **tiny.LASTING}.items()
        ]
        adapter = tiny.save_adapter(llava, tmp_path / "adapter", 0)
        enrol = ["bins", f"--adapter={adapter}", *settings]
        status, log = submit("jobs/learn.py", *enrol, MLFLOW_TRACKING_URI=tracking)
        assert status == 0 and "Release 1 is the champion" in log, log
        assert beyond_loopback(head.sockets()) == set()

        monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking)
        monkeypatch.setenv("XDG_CACHE_HOME", shared["XDG_CACHE_HOME"])
        assert Agent().evaluate().routing == {"bins": 100}
        expected = Plain(llava, adapter).answer("which bin is this", [tiny.png()])
        assert Agent().ask("which bin is this", tiny.png()).answer == expected
        assert Agent().gc(keep=0).artifacts_deleted == 1  # The record before it had answers.
