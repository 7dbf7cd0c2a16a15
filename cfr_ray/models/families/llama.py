"""Llama, and the models of its shape, such as SmolLM2."""

from cfr_ray.models.families.family import Family


class Llama(Family):
    # Llama 3.2's template would write today's date, so an expert's prompts would change each day.
    template_options = {"date_string": "26 Jul 2024"}
