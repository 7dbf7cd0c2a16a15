"""Running a command as a user does, and measuring each process that it starts."""

import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CFR = ("-m", "cfr_ray")
PLAIN = Path(__file__).with_name("plain.py")
_ROLES = {"Encoder": "encoder", "RayTrainWorker": "trainer", "RouterActor": "router"}


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: Counter[str]
    """By role, over all of its processes."""
    peak_mib: Counter[str]
    """By role, of its largest process."""

    def __str__(self) -> str:
        parts = ", ".join(f"{role} {time:.0f}" for role, time in self.cpu_seconds.most_common())
        return f"{self.seconds:.1f} s (CPU seconds: {parts})"


def watch(*arguments: object) -> Usage:
    """Run Python with these arguments."""
    roles: dict[int, str] = {}
    times, peaks = {}, Counter[int]()
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        driver = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        roles[driver.pid], root = "driver", psutil.Process(driver.pid)
        while driver.poll() is None:
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    if title := re.search("|".join(_ROLES), "".join(process.cmdline()[:1])):
                        roles[process.pid] = _ROLES[title[0]]
                    times[process.pid] = sum(process.cpu_times()[:2])
                    peaks[process.pid] = max(peaks[process.pid], process.memory_info().rss >> 20)
            with suppress(subprocess.TimeoutExpired):
                driver.wait(0.5)
        usage = Usage(time.perf_counter() - began, Counter(), Counter())
        if driver.returncode not in (0, 3):  # With 3, a release only failed its review.
            log.seek(0)
            raise SystemExit(f"{arguments} failed:\n{log.read()}")
    for pid, seconds in times.items():
        role = roles.get(pid, "Ray's own")
        usage.cpu_seconds[role] += seconds
        usage.peak_mib[role] = max(usage.peak_mib[role], peaks[pid])
    return usage
