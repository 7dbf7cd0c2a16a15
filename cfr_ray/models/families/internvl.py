"""InternVL 2.5 and later, in transformers' own format: tiles of one size."""

from cfr_ray.models.families.family import Family


class InternVl(Family):
    projectors = ("multi_modal_projector",)
    tiling_switches = ("crop_to_patches",)
