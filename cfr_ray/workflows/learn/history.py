"""What is stored of the rows that a domain was just learned from."""

from dataclasses import replace

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.location import Location
from cfr_ray.evaluation.record import Record
from cfr_ray.registry.artifacts import Artifacts
from cfr_ray.registry.manifest import (
    Domain,
    Part,
    StoredCorrections,
    StoredSource,
    StoredTest,
    StoredTraining,
)
from cfr_ray.stages.store import History
from cfr_ray.workflows.learn.plan import EncodedDomain


def history_of(
    artifacts: Artifacts, encoded: EncodedDomain, seconds: float, logged: tuple[float, float] | None
) -> History:
    """The history of these rows alone. This stores their test record."""
    domain = encoded.domain
    data = _with_absolute_images(domain.settings.data)
    training = StoredTraining(
        uri=str(domain.files.location),
        checksum=domain.train.checksum,
        settings=domain.settings.of_domain.model_copy(update={"data": data}),
        seconds=seconds,
        corrections=_store_corrections(artifacts, encoded) if domain.corrects else None,
        enrolled=encoded.plan.enrols,
        model_labelled=domain.train.model_labelled,
        logged=logged,
    )
    return History(
        rows=len(domain.train),
        trainings=(training,),
        tests=(_store_test(artifacts, encoded),) if len(domain.test) else (),
        needs_image=bool(domain.train.index["images"].all()),
        longest_answer=int(encoded.train.rows.index["targets"].max()),
        description=data.description,
    )


def in_place_of(old: Domain, new: History) -> History:
    """For `--replace`. The domain keeps its names, and its test rows until it is given others."""
    parts = dict.fromkeys(old.parts, Part(tests=())) if new.tests else old.parts
    description = new.description or old.description
    return replace(new, tests=new.tests or old.tests, parts=parts, description=description)


def _store_test(artifacts: Artifacts, encoded: EncodedDomain) -> StoredTest:
    domain = encoded.domain
    record = Record.of(encoded.test.features(), domain.test)
    return StoredTest(
        sources=tuple(StoredSource.of(s) for s in domain.test_sources if not s.passed_as),
        data=_with_absolute_images(domain.settings.reading),
        checksum=domain.test.checksum,
        features=artifacts.write(record.dump_features()),
        answers=artifacts.write(record.dump_answers()),
        model_labelled=domain.test.model_labelled,
    )


def _store_corrections(artifacts: Artifacts, encoded: EncodedDomain) -> StoredCorrections:
    """A head can make them again from their features. A LoRA needs their file."""
    plan, domain, kept = encoded.plan, encoded.domain, None
    if plan.must_be_head:
        record = Record.of(encoded.train.features(), domain.train)
        kept = artifacts.write(
            record.dump_features() | record.dump_answers() | domain.ledger.dump()
        )
    labels = plan.earlier.labels
    new_answers = tuple(domain.answers.beyond(labels)) if labels else None
    return StoredCorrections(rows=len(domain.train), new_answers=new_answers, kept=kept)


def _with_absolute_images(data: DataSettings) -> DataSettings:
    return data.model_copy(update={"images": data.images and str(Location.of(data.images))})
