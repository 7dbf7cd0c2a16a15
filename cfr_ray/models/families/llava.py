"""LLaVA 1.5: one image of one size, with no tiles."""

from cfr_ray.models.families.family import Family


class Llava(Family):
    projectors = ("multi_modal_projector",)
    tiling_switches = ()
    own_code_names = (
        ("model.layers.", "model.language_model.layers."),
        ("model.mm_projector.0.", "model.multi_modal_projector.linear_1."),
        ("model.mm_projector.2.", "model.multi_modal_projector.linear_2."),
    )
