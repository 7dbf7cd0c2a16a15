"""Imported by every worker of a private Ray before its first task, Ray's own helpers included."""

from cfr_ray.runtime.process import collect_garbage_rarely

collect_garbage_rarely()
