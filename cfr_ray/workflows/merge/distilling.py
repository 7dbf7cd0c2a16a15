"""`merge` with DATA: the merged expert learns what the old ones say on those rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import DomainFiles
from cfr_ray.data.splits import TRAIN
from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import DataError
from cfr_ray.methods.base import TrainingData
from cfr_ray.registry.artifacts import checksum
from cfr_ray.registry.manifest import Release
from cfr_ray.runtime.executor import Context
from cfr_ray.stages.distil import taught_rows
from cfr_ray.stages.encoded_rows import JoinedRows
from cfr_ray.stages.read import checking, warnings_of
from cfr_ray.stages.train import train_experts
from cfr_ray.training.result import TrainingResult
from cfr_ray.workflows.learn.checks import digest_of
from cfr_ray.workflows.learn.training import resumable


@dataclass
class Distilling:
    context: Context
    settings: Settings
    base: Release
    teachers: Sequence[str]
    rows: dict[str, Rows] = field(default_factory=dict)
    """By the name that they were given under."""

    def read(self, located: Mapping[str, DomainFiles], *, skip_bad_rows: bool) -> None:
        """Take the training rows alone, so that the review stays fair."""
        for name, files in located.items():
            with checking(self.context, self.settings, name) as checker:
                sources = [replace(source, marked=TRAIN) for source in files.train]
                self.rows[name] = checker.rows(sources, answers=False)
            checker.insist(skip_bad_rows=skip_bad_rows)
            if not len(self.rows[name]):
                raise DataError(f"{files.location}: has no training rows.")
            warnings = warnings_of(checker, name, located)
            if next(iter(self.rows[name])).answers:
                warnings.append(
                    f"{files.location}: its answers are not used. The old experts give them."
                )
            self.context.progress.warn(warnings)

    def train(self, name: str, start: Files, checkpoints: Location) -> tuple[TrainingResult, int]:
        """Also return how many rows were left out, having no room for an answer."""
        expert_set, parts = self.base.expert_set(), []
        for given, rows in self.rows.items():
            owner = expert_set.merged_into.get(given, given)
            teachers = [owner] if owner in self.teachers else self.teachers
            title = f"{given}: answering by {' or '.join(teachers)}"
            parts.append(
                taught_rows(self.context, self.settings, title, rows, expert_set, teachers)
            )
        if not (taught := sum(map(len, parts))):
            raise DataError("No row of DATA leaves room for an answer (backbone.max_tokens).")
        share = self.settings.train.validation
        held = [np.diff(np.floor(np.arange(len(part) + 1) * share)) > 0 for part in parts]
        fit, validation = (
            JoinedRows(
                tuple(
                    p.take(np.flatnonzero(h == side).tolist())
                    for p, h in zip(parts, held, strict=True)
                )
            )
            for side in (False, True)
        )
        data = TrainingData(
            fit,
            any(rows.has_images for rows in self.rows.values()),
            start=Weights(checksum(start), start.copy),
            domain=name,
            previous=expert_set if self.settings.spec.sequential else None,
            validation=validation or None,
        )
        same = digest_of("merge", {given: rows.checksum for given, rows in self.rows.items()})
        plan = resumable(self.settings, data, checkpoints / same)
        (result,) = train_experts(self.context, name, [plan])
        return result, sum(map(len, self.rows.values())) - taught
