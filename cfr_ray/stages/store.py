"""Storing a domain. Learning, correcting, merging and carrying all end here."""

from dataclasses import dataclass, field, fields

from cfr_ray.data.weights import Files
from cfr_ray.evaluation.record import HeldOut
from cfr_ray.heads.readout import Readout
from cfr_ray.registry.artifacts import Artifacts
from cfr_ray.registry.manifest import Domain, Part, StoredTest, StoredTraining


@dataclass(frozen=True)
class NewExpert:
    """What answers for a domain, and the moments that its router and head are solved from."""

    weights: Files | None
    readout: Readout
    moments: Files
    held_out: HeldOut | None = None
    head_moments: Files | None = None
    """With the ledger of their rows."""


@dataclass(frozen=True)
class History:
    """What a domain was learned from and is tested on. The fields are those of `Domain`."""

    rows: int
    trainings: tuple[StoredTraining, ...]
    tests: tuple[StoredTest, ...]
    needs_image: bool
    longest_answer: int
    description: str | None
    parts: dict[str, Part] = field(default_factory=dict)

    @classmethod
    def of(cls, domain: Domain) -> "History":
        return cls(**{each.name: getattr(domain, each.name) for each in fields(cls)})

    def __add__(self, later: "History") -> "History":
        tests = {test.checksum: test for test in (*self.tests, *later.tests)}
        return History(
            rows=self.rows + later.rows,
            trainings=self.trainings + later.trainings,
            tests=tuple(tests.values()),
            needs_image=self.needs_image and later.needs_image,
            longest_answer=max(self.longest_answer, later.longest_answer),
            description=later.description or self.description,
            parts=self.parts | later.parts,
        )


def store_domain(
    artifacts: Artifacts, name: str, expert: NewExpert, history: History, *, classifies: bool
) -> Domain:
    """Write the expert's files, and return the domain for a manifest. Hold the agent's lock."""
    return Domain(
        name=name,
        weights=artifacts.write(expert.weights) if expert.weights else None,
        readout=artifacts.write(expert.readout.dump()) if expert.readout else None,
        moments=artifacts.write(expert.moments),
        head_moments=artifacts.write(expert.head_moments) if expert.head_moments else None,
        by_head=classifies or expert.readout.head is not None,
        held_out=expert.held_out,
        **vars(history),
    )
