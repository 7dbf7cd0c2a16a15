"""`predict`: an answer for each row of a file, in input order."""

import json
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import IO, Any

import numpy as np

from cfr_ray.config.command_line import cfr_command
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.data.job_folder import refuse_temporary
from cfr_ray.data.labels import OUT_OF_SCOPE, key_of
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.data.sources import DomainFiles, Source
from cfr_ray.errors import DataError, InputError
from cfr_ray.evaluation.scorers import Scorer, row_kind
from cfr_ray.inference.expert_set import BASE
from cfr_ray.inference.runner import Sampling
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.scoring import scorer_of
from cfr_ray.report.predictions import write_predictions
from cfr_ray.report.row_file import one_or_all
from cfr_ray.results import Predictions
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context, Size
from cfr_ray.runtime.executors import Executors
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.feed import feed
from cfr_ray.stages.read import checking


@dataclass(frozen=True)
class _PredictShard:
    expert_set: Location
    expert: str
    route_only: bool
    sampling: Sampling
    force: bool
    scorers: Mapping[str | None, Scorer]
    """By the expert that answers."""
    out_of_scope: Collection[str]
    """The answers for which a refusal is right."""

    def __call__(self, model: LoadedModel, samples: list[Sample]) -> list[dict[str, Any]]:
        expert_set = cache.load(self.expert_set)
        requests = model.engine.answer(
            samples,
            expert_set,
            route_only=self.route_only,
            expert=self.expert,
            sampling=self.sampling,
            force=self.force,
        )
        lines = []
        for sample, request in zip(samples, requests, strict=True):
            answer = request.answer()
            omitted = {
                key for key in ("warnings", "alternatives", "fields") if not getattr(answer, key)
            }
            lines.append({"id": sample.id, **answer.model_dump(exclude=omitted)})
            if sample.answers:
                lines[-1]["reference"] = one_or_all(sample.answers)
            if sample.answers and key_of(sample.answers[0]) in self.out_of_scope:
                lines[-1] |= {} if self.route_only else {"score": float(answer.expert is None)}
            elif sample.answers and answer.answer is not None:
                scorer = self.scorers[answer.expert]
                if not scorer.asks_judge:
                    lines[-1]["score"] = scorer(answer.answer, sample.answers, row_kind(sample))
        return lines


@dataclass
class Predictor:
    home: Home
    release: Release
    executors: Executors
    progress: Progress
    sampling: Sampling = Sampling()
    requested: RequestedSettings | None = None
    force: bool = False

    def write(
        self, files: DomainFiles, out: Location, expert: str, *, route_only: bool
    ) -> Predictions:
        _check_output(out, [*files.train, *chain.from_iterable(files.held_out)])
        experts, scores = Counter[str](), list[float]()

        def counted() -> Iterator[dict[str, Any]]:
            for line in self.answers(files, expert, route_only=route_only):
                experts[line["expert"] or BASE] += 1
                scores.extend([line["score"]] if "score" in line else [])
                yield line

        write_predictions(out, counted())
        return Predictions(
            out=str(out),
            rows=experts.total(),
            experts=experts,
            release=self.release.number,
            warnings=self.progress.warnings,
            accuracy=100 * fmean(scores) if scores else None,
        )

    def answers(
        self, files: DomainFiles, expert: str, *, route_only: bool
    ) -> Iterator[dict[str, Any]]:
        """They arrive in any order and wait on disk, so the first comes when all are done."""
        settings, expert_set = self.release.manifest.settings, self.release.expert_set()
        expert_set.require(expert)
        nones = filter(None, (domain.none for domain in self.release.manifest.domains))
        refused = {OUT_OF_SCOPE, *map(key_of, nones)}
        with tempfile.TemporaryFile() as lines:
            with (
                self.executors.for_call() as executor,
                cache.Cache(self.home, "", settings).scratch() as scratch,
            ):
                context = Context(executor, scratch, self.progress)
                rows = self._read(context, files)
                stored = cache.save(scratch / "experts", expert_set)
                answer = _PredictShard(
                    stored, expert, route_only, self.sampling, self.force, self._scorers(), refused
                )
                may_generate = expert == BASE or self.sampling.is_constrained
                if not (self.release.manifest.uses_backbone or may_generate):
                    size = Size(len(rows), rows.distinct_images)
                    settings = executor.without_backbone(settings, size)
                offsets = _spool_answers(context, settings, rows, answer, lines)
            warned = unscored = 0
            for offset in offsets:
                lines.seek(int(offset))
                yield (line := json.loads(lines.readline()))
                warned += "warnings" in line
                unscored += "reference" in line and "score" not in line and not route_only
        if unscored and any(scorer.asks_judge for scorer in self._scorers().values()):
            command = cfr_command("evaluate", "NAME=DATA", "--teacher", "URL")
            self.progress.warn(
                [f"{unscored:,} rows have no score. To ask the judge, run: {command}"]
            )
        if warned:
            self.progress.warn([f"{warned:,} of the answers have `warnings`."])

    def _scorers(self) -> dict[str | None, Scorer]:
        """The one that each domain is tested with, unless this call names another."""
        manifest = self.release.manifest
        usual = Scorer.of(manifest.settings.data)
        own = {d.name: scorer_of(d, self.requested) for d in manifest.domains}
        return dict([(None, usual), *own.items()])

    def _read(self, context: Context, files: DomainFiles) -> Rows:
        settings, name = self.release.manifest.settings, files.location.name
        with checking(
            context, settings, name, limits=self.release.manifest.uses_backbone
        ) as checker:
            rows = checker.rows(files.test or files.train, answers=False)
        if checker.problems or not len(rows):
            problems = checker.problems.texts()
            raise DataError("\n".join(problems) or f"{files.location}: has no rows.")
        self.progress.warn(checker.warnings)
        return rows


def _check_output(out: Location, inputs: Sequence[Source]) -> None:
    refuse_temporary(Path(out.path), "--out", "Give an absolute path or a URI.")
    if out.is_folder() or out in [source.location for source in inputs]:
        raise InputError(f"--out {out}: give a file of its own, not a folder or the input.")
    try:
        if not out.is_file():
            out.write(b"")
            out.delete_file()
    except OSError as error:
        raise InputError(f"--out {out}: cannot be written ({error}).") from None


def _spool_answers(
    context: Context, settings: Settings, rows: Rows, answer: _PredictShard, lines: IO[bytes]
) -> np.ndarray:
    """Write a line for each row as it comes, and return where each row's begins."""
    work, offsets = [(shard, answer) for shard in rows.shards()], np.zeros(len(rows), np.int64)
    with context.progress.stage("Predicting", len(rows)) as advance:
        for unit, answers in feed(context, settings, work, local=rows.local):
            for position, line in zip(work[unit][0].positions, answers, strict=True):
                offsets[position] = lines.tell()
                lines.write(json.dumps(line).encode() + b"\n")
            advance(len(answers))
    return offsets
