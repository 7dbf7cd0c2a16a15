"""A learned agent, opened for measuring."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cfr_ray import Agent, Settings
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.image_files import read_image
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.evaluation.record import Record
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.scoring import read_record
from cfr_ray.registry.store import Registry
from cfr_ray.routing.moments import DomainMoments, load_moments
from cfr_ray.routing.router import Router


def in_order(rows: Rows) -> list[Sample]:
    return [replace(sample, images=tuple(map(read_image, sample.images))) for sample in rows]


def distinct_rows(data: str) -> list[Sample]:
    """A domain's training rows, one for each image."""
    rows, _ = Checker(Settings().reading).domain(find_files(Location.of(data)))
    return list({sample.images[0].digest: sample for sample in in_order(rows)}.values())


def write_rows(samples: Sequence[Sample], file: Path) -> Path:
    """As JSON Lines that both cfr-ray and the baseline read. Each row has one image."""
    file.parent.mkdir(exist_ok=True)
    with file.open("w") as out:
        for sample in samples:
            image = file.with_name(f"{sample.images[0].digest.hex()}.jpg")
            image.write_bytes(sample.images[0].data)
            row = {"question": sample.question, "answer": sample.answers[0], "image": str(image)}
            out.write(json.dumps(row) + "\n")
    return file


@dataclass
class Learned:
    home: str

    @cached_property
    def registry(self) -> Registry:
        return Registry(Home.find(self.home), "default")

    @cached_property
    def release(self) -> Release:
        return self.registry.release("challenger")

    @cached_property
    def moments(self) -> dict[str, DomainMoments]:
        read = self.release.artifacts.read
        return {
            d.name: load_moments(read(d.moments, d.name)) for d in self.release.manifest.domains
        }

    @cached_property
    def records(self) -> dict[str, Record]:
        domains = self.release.manifest.domains
        return {d.name: read_record(self.release, d.name, d.tests[0]) for d in domains}

    def rows(self, name: str) -> tuple[Rows, Rows]:
        """A domain's training and test rows, from where they were learned."""
        manifest = self.release.manifest
        files = find_files(Location.of(manifest.domain(name).trainings[0].uri))
        return Checker(manifest.settings.reading).domain(files)

    def router(self, moments: dict[str, DomainMoments] | None = None, **settings: object) -> Router:
        readers = {name: each.copy for name, each in (moments or self.moments).items()}
        return Router.solve(
            readers, self.release.manifest.settings.router.model_copy(update=settings)
        )

    def export(self, folder: Path) -> Path:
        """The experts, and the paper's router, as the baseline loads them."""
        Agent(home=self.home).export(folder, release="challenger")
        np.save(folder / "ridge.npy", self.router(kind="ridge").arrays["weights"])
        return folder
