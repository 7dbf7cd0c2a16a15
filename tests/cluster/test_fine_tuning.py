"""On a cluster, a fine-tuning job is a Ray job, which goes on while the server restarts."""

import json
import signal
from contextlib import contextmanager

import openai
import pytest

from tests import tiny
from tests.cluster.loopback import answers, one_node
from tests.processes import free_port, started, wait_until
from tests.serving.jobs.uploads import BANK, KITCHEN, create, labelled

pytestmark = pytest.mark.cluster

LIST_RAY_JOBS = """
import json, sys
from ray.job_submission import JobSubmissionClient

jobs = [job for job in JobSubmissionClient(sys.argv[1]).list_jobs() if job.submission_id]
print(json.dumps({job.submission_id: [job.status, job.runtime_env["env_vars"]] for job in jobs}))
"""


def test_a_job_is_one_ray_job_across_a_restart_and_can_be_cancelled(tmp_path, llava):
    port, dashboard = free_port(), free_port()
    config = tiny.write_config(tmp_path, llava, {"expert.kind": "head"})
    command = ["-m", "cfr_ray", "serve", "--learn", "--config", config, "--port", port]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="a key")
    jobs = client.fine_tuning.jobs
    options = "--include-dashboard=true", "--dashboard-host=127.0.0.1"

    @contextmanager
    def server():
        with started(command, tmp_path, **variables, CFR_API_KEY="a key") as family:
            health = f"http://127.0.0.1:{port}/health"
            wait_until(lambda: answers(health) or family.process.poll(), 600, 1)
            yield
            family.process.send_signal(signal.SIGTERM)
            assert family.process.wait(300) == 0

    def has_begun(job):
        return any(event.data for event in jobs.list_events(job.id))

    with one_node(tmp_path, *options, f"--dashboard-port={dashboard}") as variables:
        with server():
            job = create(client, "bank", labelled(BANK))
            wait_until(lambda: has_begun(job), 300, 1)
        with server():
            wait_until(lambda: jobs.retrieve(job.id).finished_at, 600, 1)
            assert jobs.retrieve(job.id).status == "succeeded", jobs.retrieve(job.id).error
            reply = client.chat.completions.create(
                model="bank", messages=tiny.user(BANK["card"].format(1))
            )
            assert reply.choices[0].message.content == "card"
            second = create(client, "kitchen", labelled(KITCHEN))
            wait_until(lambda: has_begun(second), 300)
            assert jobs.cancel(second.id).status == "cancelled"
        listing = ["-c", LIST_RAY_JOBS, f"http://127.0.0.1:{dashboard}"]
        with started(listing, tmp_path, **variables) as family:
            assert family.process.wait(300) == 0
            found = json.loads(family.out.read_text().splitlines()[-1])
    statuses = {name: status for name, (status, _) in found.items()}
    assert statuses == {f"{job.id}-0": "SUCCEEDED", f"{second.id}-0": "STOPPED"}
    assert {own["CFR_API_KEY"] for _, own in found.values()} == {""}
