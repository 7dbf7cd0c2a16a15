"""Time and peak memory of solving a router from stored, synthetic moments.

    python benchmarks/solving.py

Each solve has a process of its own, and reads and checks the files as the RouterActor does.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from watching import watch

from cfr_ray.config.settings import RouterSettings
from cfr_ray.registry.artifacts import Artifacts, DiskShelf
from cfr_ray.routing.moments import Moments, PackedMoments, dump_moments
from cfr_ray.routing.ridge import solve_ridge
from cfr_ray.routing.router import Router

CASES = [(200, 576, 768), (30, 4096, 1024)]
"""Domains, and the widths of the language model and the vision tower: SmolVLM's and LLaVA's."""
SOLVES = {
    "weights": "Ridge's weights alone",
    "ridge": "router.kind=ridge, with familiarity",
    "gaussian": "router.kind=gaussian, with familiarity",
}


def store(artifacts: Artifacts, domains: int, width: int, image_width: int) -> int:
    """Return the bytes of one domain."""
    chance, widths = (
        np.random.default_rng(0),
        {"prompt": width, "text": width, "image": image_width},
    )
    for _ in range(domains):
        rows = {v: chance.normal(chance.normal(size=w), size=(200, w)) for v, w in widths.items()}
        files = dump_moments({view: Moments.of(each) for view, each in rows.items()})
        artifacts.write(files)
    return sum(map(len, files.values()))


def solve(artifacts: Artifacts, kind: str) -> None:
    def read(digest: str) -> PackedMoments:
        return PackedMoments(artifacts.read(digest, "moments"))

    digests = artifacts.checksums()
    if kind == "weights":
        solve_ridge((read(digest)["prompt"] for digest in digests), 0.1)
    else:
        Router.solve({d: partial(read, d) for d in digests}, RouterSettings(kind=kind))


def main() -> None:
    for domains, width, image_width in CASES:
        with tempfile.TemporaryDirectory() as folder:
            size = store(Artifacts(DiskShelf(Path(folder)), "all"), domains, width, image_width)
            print(f"{domains} domains at width {width}, {size / 1e6:.1f} MB each", flush=True)
            for kind, title in SOLVES.items():
                usage = watch(__file__, folder, kind)
                print(f"  {title}: {usage.seconds:.0f} s, {usage.peak_mib['driver']} MiB")


if __name__ == "__main__":
    solve(Artifacts(DiskShelf(Path(sys.argv[1])), "all"), sys.argv[2]) if sys.argv[1:] else main()
