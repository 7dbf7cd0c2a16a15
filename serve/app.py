"""The application for `serve run` and `serve deploy`. `cfr serve` starts the same one."""

from cfr_ray.serving.application import build

__all__ = ["build"]
