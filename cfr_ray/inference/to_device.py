"""Copying values from the host to a device without waiting for it."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def to_device(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """Return the values as a tensor on `device`.

    A copy from ordinary memory may wait for all the work that a GPU has queued. One from pinned
    memory joins the queue.
    """
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
