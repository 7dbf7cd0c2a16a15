"""Time and peak memory of `cfr check` on generated JSON Lines, beside only parsing them.

python benchmarks/checking.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARSE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def run(*arguments: object) -> tuple[float, int]:
    """Return the seconds and the peak MiB of a Python process."""
    began = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return time.perf_counter() - began, usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        file, times = Path(folder, "train.jsonl"), []
        for rows in (100_000, 1_000_000):
            with file.open("w") as out:
                for n in range(rows):
                    row = {
                        "question": f"What is left of order {n} after the refund?",
                        "answer": n % 97,
                    }
                    out.write(json.dumps(row) + "\n")
            seconds, peak = run("-m", "cfr_ray", "check", file, "--home", Path(folder, "home"))
            times.append(seconds)
            parsing, _ = run("-c", PARSE, file)
            print(f"{rows:,} rows: {seconds:.1f} s, {peak} MiB; parsing alone {parsing:.1f} s")
        print(f"Ten times the rows take {times[1] / times[0]:.1f}× the time.")


if __name__ == "__main__":
    main()
