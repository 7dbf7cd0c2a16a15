"""Time, the driver's CPU time and peak memory of one epoch of `cfr learn`, at two sizes.

    python benchmarks/scaling.py [ROWS]

The model is the tests' tiny LLaVA, so that its weights hide no growth. Every image is distinct.
"""

import sys
import tempfile
from pathlib import Path

from watching import CFR, watch

sys.path.append(str(Path(__file__).parents[1]))
from tests import tiny


def main() -> None:
    fewer, usages = int(sys.argv[1]) if sys.argv[1:] else 1000, []
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save_llava(Path(folder, "model"))
        config = Path(__file__).with_name("backbone.yaml")
        flags = [f"--config={config}", f"--set=backbone.model={model}", "--set=train.batch_size=32"]
        flags += ["--set=train.epochs=1", "--set=generate.max_tokens=6"]
        for rows in (fewer, 10 * fewer):
            data = Path(folder, f"rows{rows}")
            tiny.write_domain(data, "what colour", list(tiny.COLOURS), train=rows, test=rows // 10)
            usages.append(watch(*CFR, "learn", data, f"--home={data}-home", *flags))
            print(f"{rows:,} rows: {usages[-1]}", flush=True)
    small, large = usages
    print(f"Time: {large.seconds / small.seconds:.1f}×")
    before, after = (usage.cpu_seconds["driver"] for usage in usages)
    print(f"The driver's CPU time: {before:.1f} and {after:.1f} s, {after / before:.2f}×")
    for role, before in small.peak_mib.items():
        after = large.peak_mib[role]
        print(f"Peak memory, {role}: {before} and {after} MiB, {after / before:.2f}×")


if __name__ == "__main__":
    main()
