"""`predict`: an answer for each row of a file, in input order."""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.data.checking import Checker
from cfr_ray.data.job_folder import refuse_temporary
from cfr_ray.data.location import Location
from cfr_ray.data.reading import read_chunks
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.data.sources import Source, find_files
from cfr_ray.errors import DataError, InputError
from cfr_ray.inference.engine import Request
from cfr_ray.inference.expert_set import BASE
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.results import Predictions
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context
from cfr_ray.runtime.executors import Executors
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.feed import feed
from cfr_ray.stages.read import reader

FEW_ROWS = 128
"""Up to this many, answering in this process is done sooner than Ray would be."""


@dataclass(frozen=True)
class _PredictShard:
    expert_set: Location
    expert: str
    route_only: bool

    def __call__(self, model: LoadedModel, samples: list[Sample]) -> list[dict[str, Any]]:
        expert_set, engine = cache.load(self.expert_set), model.engine
        # Encoding the whole shard first fills the passes best, but keeps none of them for reuse.
        at_once = self.route_only or not engine.runner.reuses_past
        rows = engine.runner.encode(samples) if at_once else samples
        requests = [Request(r, expert_set, self.expert, route_only=self.route_only) for r in rows]
        engine.run(requests)
        return [
            {"id": sample.id, **request.answer().model_dump()}
            for sample, request in zip(samples, requests, strict=True)
        ]


def predict(
    home: Home,
    release: Release,
    data: Location,
    out: Location,
    executors: Executors,
    progress: Progress,
    *,
    expert: str,
    route_only: bool,
) -> Predictions:
    settings, expert_set = release.manifest.settings, release.expert_set()
    expert_set.require(expert)
    files = find_files(data)
    sources = files.test or files.train
    _check_output(out, [*files.train, *files.test])
    here = executors.is_enough_here(settings) and _are_few(sources, settings)
    with (
        executors.here() if here else executors.distributed() as executor,
        cache.Cache(home, "", settings).scratch() as scratch,
    ):
        context = Context(executor, scratch, progress)
        with progress.stage("Checking") as advance:
            checker = Checker(settings.reading, reader(context, settings), advance)
            rows = checker.rows(sources, answers=False)
        if checker.problems or not len(rows):
            raise DataError("\n".join(checker.problems.texts()) or f"{data}: has no rows.")
        answer = _PredictShard(cache.save(scratch / "experts", expert_set), expert, route_only)
        experts = _write_answers(context, settings, rows, answer, out)
    return Predictions(out=str(out), rows=len(rows), experts=experts, release=release.number)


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


def _are_few(sources: Sequence[Source], settings: Settings) -> bool:
    chunks = chain.from_iterable(read_chunks(source, settings.reading) for source in sources)
    return all(rows <= FEW_ROWS for rows in accumulate(len(chunk.rows) for chunk in chunks))


def _write_answers(
    context: Context, settings: Settings, rows: Rows, answer: _PredictShard, out: Location
) -> Counter[str]:
    """Write a line per row, and return how many rows each expert took."""
    work = [(shard, answer) for shard in rows.shards()]
    experts: Counter[str] = Counter()
    offsets = np.zeros(len(rows), np.int64)
    # Lines arrive in any order. They wait on disk, and `out` is touched only when all are there.
    with (
        tempfile.TemporaryFile() as lines,
        context.progress.stage("Predicting", len(rows)) as advance,
    ):
        for unit, answers in feed(context, settings, work, local=rows.local):
            for position, line in zip(work[unit][0].positions, answers, strict=True):
                offsets[position] = lines.tell()
                lines.write(json.dumps(line, ensure_ascii=False).encode() + b"\n")
                experts[line["expert"] or BASE] += 1
            advance(len(answers))
        with out.create() as file:
            for offset in offsets:
                lines.seek(int(offset))
                file.write(lines.readline())
    return experts
