"""Learning on the GPU that serves. Two Rays on one machine do not know of each other's memory."""

import time
from collections.abc import Callable
from typing import TypeVar

from cfr_ray.runtime.adaptive import is_cluster_named
from cfr_ray.runtime.in_process import InProcess
from cfr_ray.runtime.progress import Progress

Result = TypeVar("Result")
_SHARE_THAT_COUNTS = 0.1
"""Of the GPU's memory: what others must hold, or give back, for another try to be worth it."""
_POLL_SECONDS = 5


def when_it_fits(work: Callable[[], Result], progress: Progress) -> Result:
    """Run the work beside the GPU's other users. If memory runs out, wait for them to free some."""
    while True:
        try:
            return work()
        except Exception as error:
            is_short = "out of memory" in str(error).lower() and not is_cluster_named()
            if not (is_short and InProcess().has_gpu()):
                raise
            failure = error.with_traceback(None)  # Its frames hold the work's tensors.
        free, total = gpu_memory()
        if total - free < _SHARE_THAT_COUNTS * total:
            raise failure
        progress.warn(
            [
                f"Waiting for GPU memory: the job does not fit in the {free / 1e9:.1f} GB that "
                f"serving and other programs leave of {total / 1e9:.1f} GB. To make room, restart "
                "the server with a lower generate.cache_tokens, and the job resumes. Or cancel it."
            ]
        )
        while gpu_memory()[0] < free + _SHARE_THAT_COUNTS * total:
            time.sleep(_POLL_SECONDS)


def gpu_memory() -> tuple[int, int]:
    """Return the free and the total bytes, once this process has given back what it can."""
    import gc

    import torch

    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return free, total
