"""Running `cfr` as a user does, and watching the processes that it starts."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil


def wait_until(condition, seconds=180, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def workers_named(title):
    """Among the processes of the Ray that this one started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if title in "".join(process.cmdline()[:1]):
                found.append(process)
    return found


class Family:
    """A process and its descendants, also those that outlive it."""

    def __init__(self, command, folder, prefix=(), **variables):
        name = uuid.uuid4().hex
        self.out, self.err = folder / f"{name}.out", folder / f"{name}.err"
        # MLflow keeps quiet under pytest and CI, which would hide its telemetry.
        hidden = (
            "CI",
            "PYTEST_CURRENT_TEST",
            "MLFLOW_DISABLE_TELEMETRY",
            "RAY_USAGE_STATS_ENABLED",
        )
        inherited = {k: v for k, v in os.environ.items() if k not in hidden}
        with self.out.open("w") as out, self.err.open("w") as err:
            self.process = psutil.Popen(
                [*prefix, sys.executable, *map(str, command)],
                stdout=out,
                stderr=err,
                cwd=folder,
                process_group=0,
                env=inherited | variables,
            )
        self._members = {self.process}

    def members(self):
        for member in list(self._members):
            if member is self.process or self.process.poll() is not None:
                with suppress(psutil.Error):
                    self._members.update(member.children(recursive=True))
        alive = []
        for member in self._members:
            with suppress(psutil.Error):
                if member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                    alive.append(member)
        self._members = {self.process, *alive}
        return alive

    def named(self, title):
        found = []
        for member in self.members():
            with suppress(psutil.Error):
                if title in " ".join(member.cmdline()):
                    found.append(member)
        return found

    def sockets(self):
        """(listening or not, address) of each TCP socket."""
        pids = {member.pid for member in self.members()}
        return {
            (each.status == psutil.CONN_LISTEN, (each.raddr or each.laddr).ip)
            for each in psutil.net_connections("tcp")
            if each.pid in pids and (each.raddr or each.status == psutil.CONN_LISTEN)
        }

    def kill(self):
        for member in self.members():
            with suppress(psutil.Error):
                member.kill()
        self.process.wait()

    def json(self):
        return json.loads(self.out.read_text())


@contextmanager
def started(command, folder, **variables):
    family = Family(command, folder, **variables)
    try:
        yield family
    finally:
        family.kill()
        print(family.err.read_text()[-4000:])


def beyond_loopback(sockets):
    addresses = {ipaddress.ip_address(address) for _, address in sockets}
    return {a for a in addresses if not (getattr(a, "ipv4_mapped", None) or a).is_loopback}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
