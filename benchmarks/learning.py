"""`cfr learn` with preset `cpu` beside the baseline, start-up included on both sides.

    python benchmarks/learning.py DATA

DATA is a domain with one image a row. Both sides have the same dtype and threads.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean, stdev

from learned import Learned, distinct_rows, write_rows
from watching import CFR, PLAIN, Usage, watch

from cfr_ray.registry.tracking import loss_curve

ROWS, PIXELS, EPOCHS = 100, 512, 3


SAME_WORK = Path(__file__).with_name("backbone.yaml")
"""As in the baseline, every row trains a LoRA, and the backbone gives the router's features."""


def learn(file: Path, dtype: str, *settings: str) -> Usage:
    settings = (f"backbone.dtype={dtype}", f"train.dtype={dtype}", *settings)
    flags = [f"--set={setting}" for setting in settings]
    return watch(
        *CFR, "learn", file, f"--config={SAME_WORK}", f"--home={file.with_name('home')}", *flags
    )


def whole_domain(file: Path, dtype: str) -> None:
    ours = learn(file, dtype, f"backbone.image_size={PIXELS}", f"train.epochs={EPOCHS}")
    agent = Learned(str(file.with_name("home")))
    our_losses = loss_curve(agent.registry, agent.release.manifest.domains[0].expert)
    plain = watch(PLAIN, "learn", file, PIXELS, dtype, EPOCHS, file.parent)
    plain_losses = json.loads(file.with_name("losses.json").read_text())
    for side, usage, losses in (("cfr-ray", ours, our_losses), ("Baseline", plain, plain_losses)):
        last = losses[-len(losses) // EPOCHS :]
        error = stdev(last) / len(last) ** 0.5
        print(f"{side}: {usage}. Last epoch's loss {fmean(last):.3f} ± {error:.3f}")
    print(f"We are {plain.seconds / ours.seconds:.2f}× as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = write_rows(distinct_rows(options.data)[:ROWS], Path(folder, "rows", "train.jsonl"))
        whole_domain(file, options.dtype)


if __name__ == "__main__":
    main()
