"""The start-up time and memory of an export that has only heads, beside loading its backbone.

python benchmarks/head_export.py --home HOME "what is my balance"
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
from heads import LOAD
from watching import CFR, watch

from cfr_ray import Agent

ASK = """import sys
from cfr_ray import Agent
assert Agent(home=sys.argv[1]).ask(sys.argv[2]).via == "head"
assert "ray" not in sys.modules and "mlflow" not in sys.modules"""
PORT = 8731


def serve(export: Path, question: str) -> None:
    began = time.perf_counter()
    command = [sys.executable, *CFR, "serve", f"--home={export}", f"--port={PORT}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as server:
        next(line for line in server.stderr if line.startswith(b"Serving"))
        body, kind = json.dumps({"text": question}).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{PORT}/v1/classify", body, kind)
        urllib.request.urlopen(request).close()
        seconds, root = time.perf_counter() - began, psutil.Process(server.pid)
        sizes = [each.memory_full_info().pss >> 20 for each in (root, *root.children(True))]
        server.send_signal(signal.SIGINT)
    print(f"cfr serve: {seconds:.1f} s, {sum(sizes)} MiB, of which the replica {max(sizes)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--home", required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        exported = Agent(home=options.home).export(export := Path(folder, "export"))
        size = sum(file.stat().st_size for file in export.rglob("*")) / 1e6
        print(f"{len(exported.domains)} heads, {size:.1f} MB")
        print(f"Loading the backbone: {watch('-c', LOAD.format(exported.backbone)).seconds:.1f} s")
        usage = watch("-c", ASK, export, options.question)
        print(f"From Python: {usage.seconds:.1f} s, {usage.peak_mib['driver']} MiB")
        serve(export, options.question)


if __name__ == "__main__":
    main()
