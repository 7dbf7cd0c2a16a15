"""Switches that hold for a whole process."""

import gc
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def is_remote() -> bool:
    """Whether work goes to a cluster that is already running."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def collect_garbage_rarely() -> None:
    """For our own processes: the collector takes a third of the time to import torch."""
    gc.set_threshold(100_000, 10, 10)


def wait_for_stop() -> None:
    """Return on Ctrl-C or SIGTERM, and ignore further ones so that the clean-up finishes."""
    received: list[int] = []
    # The handler raises nothing, since `timeout` sends a second signal right after the first.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: received.append(number))
    while not received:
        time.sleep(0.1)


@contextmanager
def redirected(descriptor: int, target: int) -> Iterator[None]:
    """Unlike contextlib's, this also holds for native code and child processes."""
    sys.stdout.flush()
    saved = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, descriptor)
        os.close(saved)


@contextmanager
def if_killed(script: str, *arguments: object) -> Iterator[None]:
    """A shell runs this script if the process ends within the block, even by `kill -9`."""
    # `read` returns when the pipe closes, which it does with this process.
    command = ["/bin/sh", "-c", f"read _; {script}", "sh", *map(str, arguments)]
    nowhere = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()
