"""The costly parts of a comparison. Each is kept once it is finished, and none is made twice."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from cfr_ray.data.image_files import read_image
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.evaluation.record import Record
from cfr_ray.method import Files, Lesson, Method, Weights
from cfr_ray.pipeline import cache
from cfr_ray.pipeline.answering import TestSet
from cfr_ray.pipeline.encode import Encoder
from cfr_ray.pipeline.encoded_rows import EncodedRows, JoinedRows
from cfr_ray.pipeline.encoded_split import EncodedSplit
from cfr_ray.pipeline.preflight import CheckedDomain
from cfr_ray.pipeline.reduce import reduce_moments
from cfr_ray.pipeline.schedule import Schedule
from cfr_ray.pipeline.train import Training, finished, train_experts
from cfr_ray.progress import Progress
from cfr_ray.registry.artifacts import checksum
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.scoring import read_record
from cfr_ray.settings import Settings


@dataclass(frozen=True)
class Expert:
    weights: Weights
    seconds: float
    """Of training, with that of the experts that it started from."""
    size: int


def size_of(files: Files) -> int:
    return sum(map(len, files.values()))


@dataclass
class Parts:
    settings: Settings
    method: Method
    domains: Sequence[CheckedDomain]
    release: Release | None
    """A domain that it learned from the same rows and settings is taken from it."""
    folder: Location
    scratch: Location
    progress: Progress

    def moments(self, domain: CheckedDomain) -> Files:
        if self.release and (known := self._known(domain)):
            return self.release.artifacts.read(known.moments, f"the moments of {known.name}")
        return cache.once(
            self.folder / f"{domain.name}.moments",
            lambda: reduce_moments(self._encoded[domain.name][0], domain.train.subjects, None)(),
        )

    def test_set(self, domain: CheckedDomain) -> TestSet:
        known = self._known(domain)
        same = [t for t in known.tests if t.checksum == domain.test.checksum] if known else []
        if self.release and same:
            record = read_record(self.release, domain.name, same[0])
        else:
            record = cache.once(
                self.folder / f"{domain.name}.record",
                lambda: Record.of(self._encoded[domain.name][1].features(), domain.test),
            )
        answers = self.folder / f"{domain.name}.answers"
        return TestSet(record, lambda: self._encoded[domain.name][1].rows, answers)

    def own_expert(self, domain: CheckedDomain) -> Expert:
        if self.release and (known := self._known(domain)):
            weights = self.release.artifacts.weights(known.expert, f"the expert {known.name}")
            return Expert(weights, known.trainings[0].seconds, size_of(weights.read()))
        return self._train(domain.name, [domain], lambda: [self._rows(domain)])

    def in_turn(self, title: str, first: Expert, replay_rows: int) -> list[Expert]:
        """One LoRA after each stage. Replayed rows take the place of new ones in its steps."""

        def rows(stage: int) -> list[EncodedRows]:
            earlier = self.domains[:stage] if replay_rows else ()
            kept = [self._rows(d).take(_replayed(d.train, replay_rows).tolist()) for d in earlier]
            return [self._rows(self.domains[stage]), *kept]

        experts = [first]
        for stage, domain in enumerate(self.domains[1:], 1):
            name = f"{domain.name} {title}"
            experts.append(self._train(name, [domain], partial(rows, stage), experts[-1]))
        return experts

    def joint(self) -> Expert:
        return self._train("all jointly", self.domains, lambda: [*map(self._rows, self.domains)])

    def buffer_size(self, replay_rows: int) -> int:
        """The bytes of training data that replay must keep."""
        samples = [s for d in self.domains for s in d.train.take(_replayed(d.train, replay_rows))]
        images = {picture for sample in samples for picture in sample.images}
        texts = "".join(t for s in samples for t in (*s.answers, *(turn.text for turn in s.turns)))
        return len(texts.encode()) + sum(len(read_image(each).data or b"") for each in images)

    def _train(
        self,
        title: str,
        budget: Sequence[CheckedDomain],
        rows: Callable[[], Sequence[EncodedRows]],
        start: Expert | None = None,
    ) -> Expert:
        """Train for as many steps as the experts of the domains in `budget` take."""
        folder = self.folder / title.replace(" ", ".")
        if (trained := finished(folder)) is None:
            settings = budget[0].settings if len(budget) == 1 else self.settings
            joined = JoinedRows(tuple(rows()))
            steps = sum(Schedule(len(d.train), d.settings.train).steps for d in budget)
            epochs = math.ceil(steps / math.ceil(len(joined) / settings.train.batch_size))
            train = settings.train.model_copy(update={"epochs": epochs, "max_steps": steps})
            settings = settings.model_copy(update={"train": train})
            sees = any(domain.train.has_images for domain in budget)
            lesson = Lesson(joined, sees, start=start.weights if start else None)
            with self.progress.stage(f"{title}: training", steps) as advance:
                (done,) = train_experts([Training(settings, lesson, joined, folder)], advance)
                trained = done.result()
        files, earlier = trained.weights["expert"], start.seconds if start else 0
        weights = Weights(checksum(files), partial(_read_expert, folder))
        return Expert(weights, trained.seconds + earlier, size_of(files))

    def _known(self, domain: CheckedDomain) -> Domain | None:
        known = self.release.manifest.domain(domain.name) if self.release else None
        same = known and [each.fingerprint for each in known.trainings] == [domain.fingerprint]
        return known if same else None

    def _rows(self, domain: CheckedDomain) -> EncodedRows:
        return self._encoded[domain.name][0].rows

    @cached_property
    def _encoded(self) -> dict[str, list[EncodedSplit]]:
        """Each domain's training and test rows, encoded once for every method."""
        splits = [pair for d in self.domains for pair in ((d.train, True), (d.test, False))]
        encoder = Encoder(self.settings, self.method, self.scratch, self.progress)
        encoded = encoder.encode("Encoding", splits, verify=True)
        return {domain.name: encoded[2 * i : 2 * i + 2] for i, domain in enumerate(self.domains)}


def _replayed(rows: Rows, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(rows))[:count]


def _read_expert(folder: Location) -> Files:
    trained = finished(folder)
    assert trained is not None
    return trained.weights["expert"]
