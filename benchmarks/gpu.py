"""Decoding and learning on a GPU, beside transformers + PEFT and beside the card's own limit.

    python benchmarks/gpu.py              # one GPU with 40 GB or more
    python benchmarks/gpu.py decoding     # one part: decoding or learning
    python benchmarks/gpu.py --tiny       # the same steps on a tiny model, on any machine

The model is the `gpu` preset's Qwen3-VL 8B, with random weights, so nothing is downloaded.
"""

import argparse
import tempfile
from pathlib import Path

import gpu_decoding
import gpu_learning
from gpu_card import DEVICE, Card
from gpu_model import RandomModel

from cfr_ray.models.quantizing import import_bitsandbytes

PARTS = {"learning": gpu_learning.measure, "decoding": gpu_decoding.measure}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=PARTS)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if DEVICE.type != "cuda" and not options.tiny:
        raise SystemExit("There is no GPU. Pass --tiny to try the steps on the CPU.")
    import_bitsandbytes()
    card = Card.measured(tiny=options.tiny)
    print(card, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        model = RandomModel(Path(folder), tiny=options.tiny)
        for name in [options.part] if options.part else PARTS:
            PARTS[name](model, card)


if __name__ == "__main__":
    main()
