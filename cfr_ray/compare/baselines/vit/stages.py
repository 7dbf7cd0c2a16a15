"""Training a `Classifier` on one domain after another, and answering with it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import torch

from cfr_ray.compare.baselines import buffer
from cfr_ray.compare.baselines.base import (
    Baseline,
    Experiment,
    Loaded,
    Part,
    TrainedExpert,
    Training,
    one_for_each_stage,
)
from cfr_ray.compare.baselines.vit.classifier import Classifier, Rows, Stage
from cfr_ray.compare.baselines.vit.rows import class_of, form_of, load_vit
from cfr_ray.config.settings import Settings
from cfr_ray.data.encoded import Encoded, RowReader
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.methods.base import Method, TrainingData
from cfr_ray.training.trainable import tensors_of


def in_turn(
    experiment: Experiment,
    title: str,
    kind: type[Classifier],
    *,
    replay: bool = False,
    first_as: type[Classifier] | None = None,
) -> Baseline:
    """`first_as` is a kind that trains as this one does on the first domain, which is shared."""
    settings, classes = experiment.settings, classes_of(experiment)
    form, experts, last = form_of(kind.encoder, settings), list[Weights](), None
    for number, name in enumerate(experiment.names):
        stage, rows = Stage(classes, number), Part(name, form=form)
        if last is None or not kind.trains_once:
            replayed = buffer.before(experiment, number, form) if replay else []
            count = sum(len(part.positions or ()) for part in replayed)
            build = partial(trainable, kind, stage, count)
            training = Training(name, [name], [rows], replayed, last, None, build, kind.changes)
            if first_as and not number:
                training = replace(training, title=f"{name} {first_as.__name__}", shared=True)
            last = experiment.train(training)
        if kind.summarises:
            summarise = partial(_summarise, kind, stage, settings, last.weights)
            last = experiment.compute(f"{name} summary", summarise, rows, last)
        experts.append(last.weights)
    assert last is not None
    return answered_by(experiment, title, kind, experts, last, replay=replay)


def answered_by(
    experiment: Experiment,
    title: str,
    kind: type[Classifier],
    experts: Sequence[Weights],
    last: TrainedExpert,
    *,
    replay: bool = False,
) -> Baseline:
    size, settings = last.size + (buffer.size(experiment) if replay else 0), experiment.settings
    return replace(
        one_for_each_stage(title, experts, last.seconds, size),
        answer=partial(_answer, kind, settings),
        form=form_of(kind.encoder, settings),
    )


def classes_of(experiment: Experiment) -> list[list[str]]:
    return [
        sorted({class_of(name, sample) for sample in experiment.training_rows(name)})
        for name in experiment.names
    ]


def trainable(
    kind: type[Classifier],
    stage: Stage,
    replayed: int,
    method: Method,
    settings: Settings,
    data: TrainingData,
    device: torch.device,
    dtype: torch.dtype,
) -> Classifier:
    with torch.random.fork_rng(devices=[]):  # The start must not depend on whether it was loaded.
        vit = load_vit(settings, device, dtype)
    model = kind.load(settings, vit, stage, data.start.read() if data.start else None)
    old = map(data.rows.read, range(len(data.rows) - replayed, len(data.rows)))
    with torch.no_grad():
        model.begin(_batches(old, model))
    return model


@torch.no_grad()
def _summarise(
    kind: type[Classifier],
    stage: Stage,
    settings: Settings,
    expert: Weights,
    loaded: Loaded,
    rows: RowReader,
) -> Files:
    model = kind.load(settings, load_vit(settings, loaded.device), stage, expert.read())
    model.summarise(_batches(map(rows.read, range(len(rows))), model))
    return model.export()["expert"]


@torch.no_grad()
def _answer(
    kind: type[Classifier],
    settings: Settings,
    loaded: Loaded,
    expert: Weights,
    rows: Sequence[Encoded | Sample],
) -> list[str]:
    files = expert.read()
    model = kind.load(settings, load_vit(settings, loaded.device), Stage.of(files), files).eval()
    best = torch.cat([model.scores(batch).argmax(1) for batch in _batches(iter(rows), model)])
    names = model.stage.names
    return [names[at].partition("/")[2] for at in best.tolist()]


def _batches(rows: Iterator[Encoded | Sample], model: Classifier) -> Iterator[Rows]:
    while batch := list(islice(rows, model.settings.encode.batch_size)):
        yield tensors_of(batch, model)
