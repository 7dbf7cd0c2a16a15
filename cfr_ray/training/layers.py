"""Running a model's layers with activation checkpointing, compiled, or both."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

_WORTH_COMPILING = 4e16
"""Weights × tokens: ten minutes of an 8B model at 10,000 tokens a second.

Compiling takes a minute or two, and is expected to save a fifth of the time after it.
"""


class Layers:
    """A model's repeated blocks.

    The checkpoint lies around a compiled block, so a pass can switch it with no new compilation.
    """

    def __init__(self, model: nn.Module) -> None:
        self.checkpointing = False
        """Whether the next pass keeps only each block's input, and recomputes the rest."""
        self._blocks = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        self._forwards = {block: block.forward for block in self._blocks}
        """What each block runs when it trains."""
        for block in self._blocks:
            block.forward = partial(self._run, block, block.forward)

    def compile(self) -> None:
        """Compile each block at its first use. Like blocks, and all lengths, share their code."""
        torch.compiler.reset()  # An earlier model's graphs would count towards torch's limit.
        for block, forward in self._forwards.items():
            self._forwards[block] = torch.compile(forward, dynamic=True)

    def repay_compiling(self, tokens: int, device: torch.device) -> bool:
        """Whether a run of so many tokens would gain, on a machine that has the tools."""
        weights = sum(weight.numel() for block in self._blocks for weight in block.parameters())
        is_long = weights * tokens >= _WORTH_COMPILING
        return is_long and device.type == "cuda" and _can_build_kernels()

    def _run(self, block: Any, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (block.training and torch.is_grad_enabled()):
            return plain(*args, **kwargs)  # Validation is too short to repay its own compilation.
        forward = partial(self._forwards[block], **kwargs)
        if self.checkpointing:
            return checkpoint(forward, *args, use_reentrant=False)
        return forward(*args)


def _can_build_kernels() -> bool:
    """Triton builds its launcher with the first of these C compilers."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler and find_spec("triton"))
