"""`predict`: a file's rows through Ray Data, and their answers in input order."""

import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cfr_ray.cluster import ray_session
from cfr_ray.data.checking import Checker
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import find_files
from cfr_ray.engine import BASE, Engine, Request
from cfr_ray.errors import DataError, InputError
from cfr_ray.job_folder import refuse_temporary
from cfr_ray.method import load_method
from cfr_ray.pipeline import cache
from cfr_ray.pipeline.pool import stream
from cfr_ray.progress import Progress
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.results import Predictions, answer_of


@dataclass(frozen=True)
class PredictShard:
    knowledge: Location
    samples: Location
    expert: str
    route_only: bool
    at_once: bool
    """Route the whole shard first, which fills the passes best but keeps none for reuse."""

    def run(self, engine: Engine) -> list[dict[str, Any]]:
        knowledge, samples = cache.load(self.knowledge), cache.load(self.samples)
        rows = engine.runner.encode(samples) if self.at_once else samples
        requests = [
            Request(row, knowledge, self.expert, route_only=self.route_only) for row in rows
        ]
        engine.run(requests)
        return [
            {"id": sample.id, **answer_of(request).model_dump()}
            for sample, request in zip(samples, requests, strict=True)
        ]


def predict(
    home: Home,
    release: Release,
    data: Location,
    out: Location,
    progress: Progress,
    *,
    expert: str,
    route_only: bool,
) -> Predictions:
    settings = release.manifest.settings
    release.knowledge().require(expert)
    refuse_temporary(Path(out.path), "--out", "Give an absolute path or a URI.")
    files = find_files(data)
    sources = files.test or files.train
    if out.is_folder() or out in [source.location for source in (*files.train, *files.test)]:
        raise InputError(f"--out {out}: give a file of its own, not a folder or the input.")
    with progress.stage("Checking") as advance:
        checker = Checker(settings.reading, load_method(settings).inspect, advance)
        rows = checker.rows(sources, answers=False)
    if checker.problems or not len(rows):
        raise DataError("\n".join(checker.problems.texts()) or f"{data}: has no rows.")
    try:
        if not out.is_file():
            out.write(b"")
            out.delete_file()
    except OSError as error:
        raise InputError(f"--out {out}: cannot be written ({error}).") from None
    with ray_session(), cache.Cache(home, "", settings).scratch() as scratch:
        experts = _answer(
            release, rows, out, scratch, progress, expert=expert, route_only=route_only
        )
    return Predictions(out=str(out), rows=len(rows), experts=experts, release=release.number)


def _answer(
    release: Release,
    rows: Rows,
    out: Location,
    scratch: Location,
    progress: Progress,
    *,
    expert: str,
    route_only: bool,
) -> Counter[str]:
    """Write a line per row, and return how many rows each expert took."""
    knowledge = cache.save(scratch / "knowledge", release.knowledge())
    at_once = route_only or release.manifest.settings.expert.scope == "all"
    work, positions = [], []
    for number, shard in enumerate(rows.shards()):
        file = cache.save(scratch / f"{number}.samples", [sample for _, sample in shard])
        work.append(PredictShard(knowledge, file, expert, route_only, at_once))
        positions.append(np.array([position for position, _ in shard]))
    experts: Counter[str] = Counter()
    offsets = np.zeros(len(rows), np.int64)
    # Lines arrive in any order. They wait on disk, and `out` is touched only when all are there.
    with tempfile.TemporaryFile() as lines, progress.stage("Predicting", len(rows)) as advance:
        for unit, answers in stream(release.manifest.settings, work):
            for position, answer in zip(positions[unit], answers, strict=True):
                offsets[position] = lines.tell()
                lines.write(json.dumps(answer, ensure_ascii=False).encode() + b"\n")
                experts[answer["expert"] or BASE] += 1
            advance(len(answers))
        with out.create() as file:
            for offset in offsets:
                lines.seek(int(offset))
                file.write(lines.readline())
    return experts
