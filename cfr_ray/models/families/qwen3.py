"""Qwen3, which thinks aloud unless its template is told otherwise."""

from cfr_ray.models.families.family import Family


class Qwen3(Family):
    # Rows have no thoughts, so an expert would learn to open each answer with an empty one.
    template_options = {"enable_thinking": False}
