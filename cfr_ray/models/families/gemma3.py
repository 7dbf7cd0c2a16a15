"""Gemma 3: one image of one size, whose tokens all see each other."""

from cfr_ray.models.families.family import Family


class Gemma3(Family):
    projectors = ("multi_modal_projector",)
    tiling_switches = ()
    image_margin = "\n\n"
    attends_within_images = True
