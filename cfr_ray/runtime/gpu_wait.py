"""Saying what a worker waits for, when Ray has no GPU for it. Ray itself waits in silence."""

import logging
import time
from collections.abc import Mapping

from cfr_ray.runtime import resources
from cfr_ray.runtime.serve_state import serve_state

logger = logging.getLogger(__name__)
SHARING = "Stop a server, or start both with a part of a GPU, as in cluster.gpus_per_worker=0.5."
_PATIENCE_SECONDS = 10
"""The last stage's workers may need this long to give their GPUs back."""


def announce_wait(gpus: float) -> None:
    """Log why a worker that needs so many GPUs will have to wait, if it will."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while resources.free_gpus() < gpus - 1e-4:
        served, live = serve_state().gpus, resources.live_gpus()
        if served and lacks_room(gpus, served, resources.cluster_gpus()):
            reason = f"{held_by(served)} {SHARING}"
        elif lacks_room(gpus, served, live):
            reason = f"The nodes that are up have {live}, so the autoscaler must start another."
        elif time.monotonic() > deadline:
            reason = "Other jobs hold them. `ray status` shows what is in use."
        else:
            time.sleep(0.2)
            continue
        logger.warning("Waiting for a GPU. %s", reason)
        return


def lacks_room(wanted: float, served: Mapping[str, float], gpus: int) -> bool:
    return round(wanted + sum(served.values()), 4) > gpus  # Ray counts in ten-thousandths.


def held_by(served: Mapping[str, float]) -> str:
    holders = ", ".join(f"{name} holds {gpus:.3g}" for name, gpus in sorted(served.items()))
    return f"Of {resources.cluster_gpus()} GPU(s), the Serve application {holders}."
