"""Each domain's mean feature, and a row's cosine to it."""

from collections.abc import Sequence

import numpy as np

from cfr_ray.compare.baselines.base import Experiment, HeldOut
from cfr_ray.routing.moments import PackedMoments
from cfr_ray.routing.pins import unit_rows


class Prototypes:
    def __init__(self, experiment: Experiment, views: Sequence[str]) -> None:
        self._names = experiment.names
        domains = [PackedMoments(experiment.moments(name)) for name in self._names]
        self._directions: dict[str, np.ndarray] = {}
        for view in views:
            if having := [number for number, moments in enumerate(domains) if view in moments]:
                means = unit_rows(np.stack([domains[number][view].mean for number in having]))
                self._directions[view] = means.T @ np.eye(len(domains))[having]

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in self._directions.values())

    def cosines(self, stage: int, rows: HeldOut) -> np.ndarray:
        """[rows, domains so far], averaged over the views that a row has."""
        by_view = [
            unit_rows(rows.features[view]) @ directions[:, : stage + 1]
            for view, directions in self._directions.items()
            if view in rows.features
        ]
        return np.asarray(np.nanmean(by_view, 0))

    def nearest(self, stage: int, rows: HeldOut) -> list[str]:
        return [self._names[best] for best in self.cosines(stage, rows).argmax(1)]

    def shares(self, stage: int, rows: HeldOut, temperature: float) -> list[dict[str, float]]:
        """The softmax of the cosines, to two places, with the largest first and none of 0."""
        weights = np.exp((self.cosines(stage, rows) - 1) / temperature)
        shares = weights / weights.sum(1, keepdims=True)
        return [
            {
                self._names[at]: share
                for at in np.argsort(-row)
                if (share := round(float(row[at]), 2))
            }
            for row in shares
        ]
