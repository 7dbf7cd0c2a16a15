"""LLaVA 1.5: one image of one size, with no tiles."""

from cfr_ray.models.family import Family


class Llava(Family):
    projectors = ("multi_modal_projector",)
    tiling_switches = ()
