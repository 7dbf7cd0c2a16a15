"""The queue across restarts, crashes and several servers."""

import os
import shutil
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from cfr_ray import Settings
from cfr_ray.registry.home import Home
from cfr_ray.runtime.in_process import InProcess
from cfr_ray.runtime.progress import Progress
from cfr_ray.serving.jobs import runners
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.jobs.records import Ending, Failure, JobRequest
from cfr_ray.serving.jobs.runners import InOwnProcess, Running
from cfr_ray.workflows.job import gpu_sharing
from cfr_ray.workflows.job.events import JobProgress
from tests.processes import wait_until
from tests.serving.jobs.uploads import KITCHEN, Held, labelled, told
from tests.serving.local import InThisProcess, serving

WAIT = 180


@contextmanager
def queue_of(agent, runner, served=None):
    queue = JobQueue(Home(agent.home), agent.name, Settings(), runner, InThisProcess())
    queue.start(served)
    try:
        yield queue
    finally:
        queue.close()


def submit(queue, domain="kitchen", content=None):
    with queue.staging() as folder:
        (folder / "train.jsonl").write_bytes(content or labelled(KITCHEN))
        return queue.submit(folder, JobRequest(domain=domain, data="train.jsonl")).id


def test_a_job_that_had_released_when_the_server_stopped_is_not_learned_twice(empty):
    with queue_of(empty, held := Held(learns_first=True)) as queue:
        job = submit(queue)
        wait_until(lambda: held.started)
        assert queue.cancel(job).status == "running"
        assert "too late" in queue.events(job)[-1].message
    assert queue.get(job).status == "running"

    asked, loaded = threading.Event(), threading.Event()

    def served():
        asked.set()
        return 2 if loaded.is_set() else 1

    with queue_of(empty, InThisProcess(), served) as queue:
        assert asked.wait(WAIT) and queue.get(job).status == "running"
        loaded.set()
        outcome = queue.wait(job, WAIT).outcome
        wait_until(lambda: not queue._supervisor._threads)  # An idle queue has no thread.
    assert (outcome.release, outcome.champion_before, outcome.learned) == (2, 1, True)
    assert len(empty.releases().releases) == 2

    empty.forget("kitchen", purge=True)
    assert queue.jobs() == []


class Counting:
    def __init__(self, ends):
        self.started, self._ends = [], ends

    @contextmanager
    def start(self, store, job, step):
        self.started.append(job.id)
        if self._ends:
            store.save_ending(job.id, step, Ending(error=Failure(code="failed", message="No.")))
        yield Running(lambda: False, lambda: None)


def test_two_servers_on_one_home_run_each_job_once_and_in_order(empty):
    runner = Counting(ends=True)
    with queue_of(empty, runner) as one, queue_of(empty, runner) as other:
        jobs = [submit(queue) for queue in (one, other) * 3]
        assert {other.wait(job, WAIT).status for job in jobs} == {"failed"}
    assert runner.started == jobs


def test_a_process_that_keeps_dying_fails_its_job(empty):
    with queue_of(empty, runner := Counting(ends=False)) as queue:
        job = queue.wait(submit(queue), WAIT)
    assert "stopped 3 times" in job.error.message and len(runner.started) == 3


def test_the_real_process_runs_a_job(empty):
    with queue_of(empty, InOwnProcess(os.environ)) as queue:
        job = queue.wait(submit(queue, content=b"{oops\n"), WAIT)
    assert job.error.code == "bad_data", queue.store.output(job.id).read_text()


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_a_process_has_no_key_and_ends_with_its_children(empty, monkeypatch, ending):
    script = 'sleep 600 & echo "$! key=$CFR_API_KEY$CFR_UPSTREAM_KEY"; wait'
    monkeypatch.setattr(runners, "_command", lambda *_: ["/bin/sh", "-c", script])
    keys = {"CFR_API_KEY": "a", "CFR_UPSTREAM_KEY": "b"}
    with queue_of(empty, InOwnProcess({**os.environ, **keys})) as queue:
        output = queue.store.output(job := submit(queue))
        child, key = wait_until(lambda: output.exists() and output.read_text()).split()
        assert key == "key="
        process = psutil.Process(int(child))
        if ending == "cancel":
            assert queue.cancel(job).status == "cancelled"
    wait_until(lambda: has_ended(process))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_message_shows_no_place_on_the_server(empty):
    queue = JobQueue(Home(empty.home), empty.name, Settings())
    job = queue.get(submit(queue))
    progress, upload = JobProgress(queue.store, job, []), queue.store.upload(job.id)
    text = f"{upload}/a/b.csv, ({empty.home}/cache/x), {sys.prefix}/lib and s3://b/c: 1/2 a/b."
    hidden = "<a place on the server>"
    assert progress.for_the_caller(text) == f"a/b.csv, ({hidden}), {hidden} and {hidden}: 1/2 a/b."


def test_a_job_that_does_not_fit_beside_the_server_says_so_and_tries_again(monkeypatch):
    free = iter([2e9, 2.1e9, 9e9])
    monkeypatch.setattr(InProcess, "has_gpu", lambda _: True)
    monkeypatch.setattr(gpu_sharing, "is_cluster_named", lambda: False)
    monkeypatch.setattr(gpu_sharing, "gpu_memory", lambda: (next(free), 16e9))
    monkeypatch.setattr(gpu_sharing, "_POLL_SECONDS", 0)
    progress = Progress(shown=False)

    def work():
        if not progress.warnings:
            raise RuntimeError("CUDA out of memory.")
        return "learned"

    assert gpu_sharing.when_it_fits(work, progress) == "learned"
    assert "2.0 GB" in progress.warnings[0] and next(free, None) is None


def test_jobs_and_files_of_format_1_open_and_a_queued_job_goes_on(empty):
    archive = Path(__file__).parents[2] / "stored/jobs-format-1.tar.xz"
    shutil.unpack_archive(archive, empty.home, filter="data")
    with serving(empty, learn=True, runner=(runner := Counting(ends=True))) as server:
        client = server.openai
        queued, failed, succeeded = client.fine_tuning.jobs.list()
        assert (succeeded.fine_tuned_model, succeeded.metadata) == ("bank", {"team": "cards"})
        assert succeeded.cfr["outcome"]["release"] == 2
        assert "Solving the router" in told(client, succeeded)
        assert "row 1" in failed.error.message
        server.jobs.wait(queued.id, WAIT)
        assert runner.started == [queued.id]
        (spare,) = client.files.list()
        assert client.files.content(spare.id).read() == labelled(KITCHEN)
