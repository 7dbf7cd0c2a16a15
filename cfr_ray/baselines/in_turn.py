"""One LoRA, tuned on each domain in turn, with or without some rows of the earlier ones."""

from collections.abc import Mapping

import numpy as np

from cfr_ray.baselines.base import Baseline, Experiment, all_to
from cfr_ray.data.image_files import file_size


def without_replay(experiment: Experiment) -> Baseline:
    return _build(experiment, "One LoRA, in turn", "in turn", {})


def with_replay(experiment: Experiment) -> Baseline:
    """Replayed rows take the place of new ones in its steps."""
    kept = {
        name: np.random.default_rng(0).permutation(len(experiment.training_rows(name)))[
            : experiment.replay_rows
        ]
        for name in experiment.names
    }
    return _build(experiment, "One LoRA, in turn, with replay", "with replay", kept)


def _build(
    experiment: Experiment, title: str, label: str, kept: Mapping[str, np.ndarray]
) -> Baseline:
    names = experiment.names
    experts = [experiment.own_expert(names[0])]
    for stage, name in enumerate(names[1:], 1):
        replayed = {earlier: kept[earlier] for earlier in names[:stage] if kept}
        experts.append(experiment.train(f"{name} {label}", [name], replayed, experts[-1]))
    return Baseline(
        title,
        lambda stage, name: all_to(experiment, name, experts[stage].weights.checksum),
        {expert.weights.checksum: expert.weights for expert in experts},
        experts[-1].seconds,
        experts[-1].size + _buffer_size(experiment, kept),
    )


def _buffer_size(experiment: Experiment, kept: Mapping[str, np.ndarray]) -> int:
    """The bytes of training data that replay must keep."""
    samples = [s for name, rows in kept.items() for s in experiment.training_rows(name).take(rows)]
    images = {picture for sample in samples for picture in sample.images}
    texts = "".join(t for s in samples for t in (*s.answers, *(turn.text for turn in s.turns)))
    return len(texts.encode()) + sum(map(file_size, images))
