"""Time and peak memory of `cfr check` on generated JSON Lines, beside only parsing them.

python benchmarks/checking.py
"""

import json
import tempfile
from pathlib import Path

from watching import CFR, watch

PARSE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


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
            ours = watch(*CFR, "check", file, "--home", Path(folder, "home"))
            times.append(ours.seconds)
            print(f"{rows:,} rows: {ours.seconds:.1f} s, {ours.peak_mib['driver']} MiB", end="; ")
            print(f"parsing alone {watch('-c', PARSE, file).seconds:.1f} s")
        print(f"Ten times the rows take {times[1] / times[0]:.1f}× the time.")


if __name__ == "__main__":
    main()
