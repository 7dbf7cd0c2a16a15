"""Whether LEAR's three losses hold its branches still, and what each one's gradient does.

    python benchmarks/lear_drift.py DOMAIN... [--set KEY=VALUE]... [--only ROW]...

It trains the product's own modules under preset `lear-vit`, and scores with the domain given, so
that only the branches can forget. Drift is how far a branch's features of the first domain's test
images move after that domain, as a share of their spread. Gradients are on the branches, at the
second domain's first and last step. Beside each norm is the cosine of its descent with the way back
to the frozen weights: above 0 holds the branches, and below 0 drives them away.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from lear_ablation import Experiment
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from cfr_ray.cli.options import overrides
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.values import with_values
from cfr_ray.data.weights import Weights
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.methods.base import TrainingData, load_method
from cfr_ray.registry.artifacts import checksum
from cfr_ray.training.optimizers import PlainStepper
from cfr_ray.training.schedule import Schedule

NO_LOSSES = {"lear.mi_weight": 0, "lear.kl_weight": 0, "lear.hsic_weight": 0}
VARIANTS = {
    "No losses": NO_LOSSES,
    "The preset": {},
    "All weights 1": {"lear.kl_weight": 1},
    "No losses, clipped": NO_LOSSES | {"train.clip": 1},
    "All weights 1, clipped": {"lear.kl_weight": 1, "train.clip": 1},
}


def gradients(model, rows) -> str:
    weights, cells = list(model.branches.parameters()), []
    back = (parameters_to_vector(model.frozen.parameters()) - parameters_to_vector(weights)).data
    for name, loss in model.losses(rows).items():
        parts = torch.autograd.grad(
            loss / len(rows), weights, retain_graph=True, materialize_grads=True
        )
        descent = -parameters_to_vector(parts)
        cosine = f" ({torch.cosine_similarity(descent, back, 0):+.2f})" if back.any() else ""
        cells.append(f"{name} {descent.norm():.3g}{cosine}")
    return ", ".join(cells)


@torch.no_grad()
def features(model, rows) -> tuple[Tensor, Tensor]:
    return model.branches(torch.stack([row.tensors["hidden"] for row in rows]))


def run(experiment: Experiment, title: str) -> None:
    settings, names = with_values(experiment.base, VARIANTS[title]), experiment.names
    experts, when_new, notes, shared = {}, [], [], None
    for stage, name in enumerate(names):
        split = experiment.train[name]
        data = TrainingData(split, True, domain=name, samples=split.samples)
        if experts:
            known = {n: replace(expert, shared=shared) for n, expert in experts.items()}
            previous = ExpertSet(0, experiment.routers[stage - 1], known, 1)
            data = replace(data, previous=previous, features={"image": split.features}.copy)
        torch.manual_seed(settings.train.seed)
        model = load_method(settings).trainable(settings, data, experiment.device, torch.float32)
        stepper = PlainStepper(model, settings.train, 1, torch.float32)
        schedule = Schedule(len(split), settings.train)
        for step, batch in enumerate(schedule.batches()):
            rows = [{k: v.clone() for k, v in split.read(row).tensors.items()} for row in batch]
            if stage == 1 and step in (0, schedule.steps - 1) and settings.lear.mi_weight:
                notes.append(f"step {step + 1}: {gradients(model, rows)}")
            if not np.isfinite(stepper.accumulate(rows, 1 / len(rows))):
                print(f"| {title} | diverged on {name}, at step {step + 1} |", *notes, sep="\n  ")
                return
        made = {k: Weights(checksum(files), files.copy) for k, files in model.export().items()}
        shared, experts[name] = made["shared"], made["expert"]
        when_new.append(given(experiment, name, experts, shared))
        if stage == 0:
            before = features(model, experiment.test[name].rows)
    final = [*(given(experiment, name, experts, shared) for name in names[:-1]), when_new[-1]]
    pairs = zip(before, features(model, experiment.test[names[0]].rows), strict=True)
    drifts = [f"{(now - then).norm() / (then - then.mean(0)).norm():.2f}" for then, now in pairs]
    figures = np.mean(when_new), np.mean(final), np.subtract(final, when_new)[:-1].mean()
    row = " | ".join([title, *(f"{each:.1f}" for each in figures), *drifts])
    print(f"| {row} |", *notes, sep="\n  ", flush=True)


def given(experiment: Experiment, name: str, experts: dict[str, Weights], shared: Weights) -> float:
    return experiment.accuracy(name, [name] * len(experiment.test[name]), experts, shared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("domains", type=Path, nargs="+")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--only", action="append", choices=list(VARIANTS))
    arguments = parser.parse_args()
    requested = RequestedSettings.of("lear-vit", overrides(arguments.set))
    experiment = Experiment(arguments.domains, requested, None)
    print("| | MFT | MFN | BWT | Global drift | Local drift |\n|---|---|---|---|---|---|")
    for title in arguments.only or VARIANTS:
        run(experiment, title)


if __name__ == "__main__":
    main()
