"""The whole server in this process, with no Ray: for tests of what it answers."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2 as httpx
import openai
import uvicorn

from cfr_ray.registry.home import Home
from cfr_ray.runtime.resources import Workers
from cfr_ray.serving.application import first_release, teacher_of
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.front import Front, needs_jobs
from cfr_ray.serving.guards import key_digest
from cfr_ray.serving.jobs.runners import Running
from cfr_ray.serving.replica import Replica
from cfr_ray.workflows.job.steps import run_step
from tests.processes import wait_until


class _Stream:
    def __init__(self, updates):
        self._updates = updates

    def __aiter__(self):
        return self._updates

    def cancel(self):
        self.closing = asyncio.ensure_future(self._updates.aclose())


class _Handle:
    """What the dispatcher uses of Ray Serve's."""

    def __init__(self, replica):
        self._replica = replica

    def options(self, method_name, stream=False):
        wrap, method = (
            _Stream if stream else asyncio.ensure_future,
            getattr(self._replica, method_name),
        )
        return SimpleNamespace(remote=lambda question: wrap(method(question)))

    def broadcast(self, method):
        call = getattr(self._replica, method)
        return SimpleNamespace(results_async=lambda **options: asyncio.gather(call(), **options))


class InThisProcess:
    """Runs a job's step to its end, on the queue's own thread."""

    @contextmanager
    def start(self, store, job, step):
        run_step(store, job.id, step)
        yield Running(lambda: False, lambda: None)


@contextmanager
def serving(
    agent,
    key=None,
    reference="champion",
    first=None,
    runner=None,
    teacher=None,
    settings=None,
    **serve,
):
    """With `first`, it is a replica that restarts in a server which began with that release.

    With `learn=True`, or with a log and a `teacher`'s address, jobs learn in this process, or by
    `runner`. `settings` are by their dotted names.
    """
    home = Home(agent.home)
    overrides = {"serve": serve} | ({"teacher.model": "big"} if teacher else {}) | (settings or {})
    release = first or first_release(home, agent.name, reference, overrides)
    settings = release.manifest.settings
    endpoint = teacher_of(home, agent.name, reference, release, teacher)
    replica = Replica(home, agent.name, reference, release, Workers(1, 1, 0, 1))
    dispatcher = Dispatcher(_Handle(replica), settings.serve.max_requests)
    learns = needs_jobs(home, reference, settings, endpoint)
    runners = (runner or InThisProcess(), InThisProcess()) if learns else ()
    front = Front(dispatcher, home, agent.name, settings, key_digest(key), "/", runners, endpoint)
    app = front.app
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_keep_alive=90))
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]

    async def run():
        await front.start()
        await server.serve([listener])
        await front.close()
        await replica.stop()

    (thread := threading.Thread(target=asyncio.run, args=[run()], daemon=True)).start()
    wait_until(lambda: server.started)
    url = f"http://127.0.0.1:{port}"
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with (
        httpx.Client(base_url=url, timeout=60, headers=headers) as http,
        openai.OpenAI(
            base_url=f"{url}/v1", api_key=key or "a caller's key", max_retries=0
        ) as client,
    ):
        try:
            yield SimpleNamespace(
                url=url,
                port=port,
                http=http,
                openai=client,
                replica=replica,
                log=front.log,
                jobs=front.jobs,
                takeover=front.takeover,
                learner=front.learner,
            )
        finally:
            server.should_exit = True
    thread.join()


@contextmanager
def half_uploaded(port):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += "Content-Length: 1000\r\nContent-Type: application/json\r\n"
        connection.sendall(f'{head}Authorization: Bearer a test key\r\n\r\n{{"mess'.encode())
        yield connection
