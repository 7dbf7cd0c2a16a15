"""Memory and accuracy of one domain with preset `cpu`, at full size and in 8 and 4 bits.

    python benchmarks/quantizing.py DATA [--rows N] [--set KEY=VALUE ...]

DATA is a folder with train.json and test.json. Each side is a process of its own, which runs all
stages without Ray. So its peak holds the encoder's copy of the model and the trainer's.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch
from one_lora import accuracy, splits

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.models.loading import ModelLoader
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.runtime import executors

SIDES = ("none", "8bit", "4bit")


def weight_bytes(overrides: dict[str, object]) -> int:
    """Of the model as it is loaded to answer, with the scales of its quantised layers."""
    backbone = RequestedSettings.of("cpu", overrides).for_new_agent(bool).backbone
    prompter = Prompter(backbone)
    dtype = torch.float32 if backbone.dtype == "auto" else getattr(torch, backbone.dtype)
    model = ModelLoader(prompter.model_class, prompter.config, backbone).load(
        torch.device("cpu"), dtype
    )
    return sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())


def one_side(data: Path, rows: int | None, overrides: dict[str, object]) -> str:
    executors.new_executor = lambda here: here
    train, test = splits(data)
    right = accuracy(data, train[:rows], test, overrides)
    seconds, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        f"weights {weight_bytes(overrides) / 2**20:.0f} MiB, peak {peak / 2**10:.0f} MiB, "
        f"{right:.0f}% right, {seconds:.0f} CPU seconds"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, help="how many of the first training rows to use")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--side", choices=SIDES, help="only this one, in this process")
    options = parser.parse_args()
    if not options.side:
        for side in SIDES:
            subprocess.run([sys.executable, *sys.argv, f"--side={side}"], check=True)
        return
    overrides = {"generate.max_tokens": 16} | dict(each.split("=", 1) for each in options.set)
    overrides["backbone.quantize"] = None if options.side == "none" else options.side
    print(f"{options.side}: {one_side(options.data, options.rows, overrides)}", flush=True)


if __name__ == "__main__":
    main()
