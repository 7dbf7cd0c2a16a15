"""The rows that a method with replay keeps. Every such method keeps the same ones."""

import numpy as np

from cfr_ray.compare.baselines.base import Experiment, Form, Part, TrainedExpert, Training
from cfr_ray.data.image_files import file_size


def kept_rows(experiment: Experiment, domain: str, form: Form | None = None) -> Part:
    order = np.random.default_rng(0).permutation(len(experiment.training_rows(domain)))
    return Part(domain, order[: experiment.replay_rows].tolist(), form)


def before(experiment: Experiment, stage: int, form: Form | None = None) -> list[Part]:
    """Those of the domains before this stage."""
    return [kept_rows(experiment, name, form) for name in experiment.names[:stage]]


def size(experiment: Experiment) -> int:
    """The bytes of training data that are kept after the last stage."""
    parts = before(experiment, len(experiment.names))
    samples = [s for p in parts for s in experiment.training_rows(p.domain).take(p.positions or [])]
    images = {picture for sample in samples for picture in sample.images}
    texts = "".join(t for s in samples for t in (*s.answers, *(turn.text for turn in s.turns)))
    return len(texts.encode()) + sum(map(file_size, images))


def separate_experts(experiment: Experiment, *, replay: bool) -> dict[str, TrainedExpert]:
    """A fresh LoRA for each domain. With replay, it also sees the earlier domains' kept rows."""
    return {
        name: experiment.train(
            Training(f"{name} with replay", [name], replayed=before(experiment, stage), shared=True)
        )
        if replay and stage
        else experiment.own_expert(name)
        for stage, name in enumerate(experiment.names)
    }
