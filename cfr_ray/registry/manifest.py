"""A release as it is stored: plain JSON that names its artifacts by checksum."""

import json
from dataclasses import dataclass, replace

from pydantic import BaseModel, ValidationError

from cfr_ray.configuration import Choices
from cfr_ray.data.checking import Checker
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import Source
from cfr_ray.engine import Knowledge
from cfr_ray.errors import StorageError
from cfr_ray.evaluation.record import Score
from cfr_ray.method import Files, load_method
from cfr_ray.registry.artifacts import Artifacts
from cfr_ray.routing.router import Router
from cfr_ray.settings import DataSettings, Settings

FORMAT = 1
MANIFEST_FILE = "manifest.json"
_PER_CALL = ("data.", "generate.", "encode.", "serve.", "cluster.", "cache.")


class StoredSource(BaseModel, frozen=True):
    uri: str
    is_tree: bool
    split: str | None


class StoredTest(BaseModel, frozen=True):
    """A test set: where to read it again, and its record."""

    sources: tuple[StoredSource, ...]
    data: DataSettings
    checksum: str
    features: str
    answers: str

    def reread(self, settings: Settings) -> Rows | None:
        """The test rows, unless their files have gone or changed."""
        sources = [Source(Location.of(s.uri), s.is_tree, s.split) for s in self.sources]
        for limits in (False, True):  # Rows past the backbone's limits may have been skipped.
            inspect = load_method(settings).inspect if limits else None
            rows = Checker(self.data, inspect).test_rows(sources)
            if not len(rows) or rows.checksum == self.checksum:
                return rows if len(rows) else None
        return None


class StoredTraining(BaseModel, frozen=True):
    """One body of data that went into a domain."""

    uri: str
    seed: int
    checksum: str
    fingerprint: str
    seconds: float = 0.0
    """How long its steps took."""


class Domain(BaseModel, frozen=True):
    name: str
    rows: int
    trainings: tuple[StoredTraining, ...]
    expert: str
    moments: str
    tests: tuple[StoredTest, ...] = ()
    score: Score | None = None
    description: str | None = None


class Stage(BaseModel, frozen=True):
    """A row of the metric matrix."""

    release: int | None
    """None for the manifest's own release, which has no number until MLflow gives it one."""
    learned: str | None
    accuracy: dict[str, float | None]


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    change: str
    parent: int | None
    settings: Settings
    defaults: Settings
    """What the next `learn` starts from."""
    domains: tuple[Domain, ...]
    """In learning order."""
    router: str
    router_sha256: str
    shared: str | None = None
    stages: tuple[Stage, ...] = ()

    def domain(self, name: str) -> Domain | None:
        return next((domain for domain in self.domains if domain.name == name), None)

    def checksums(self) -> set[str]:
        """Every artifact that the release needs."""
        tests = [test for domain in self.domains for test in domain.tests]
        return {
            *filter(None, (self.router, self.shared)),
            *(digest for domain in self.domains for digest in (domain.expert, domain.moments)),
            *(digest for test in tests for digest in (test.features, test.answers)),
        }

    def dump(self) -> Files:
        return {MANIFEST_FILE: self.model_dump_json(indent=1).encode()}

    @classmethod
    def load(cls, files: Files) -> "Manifest":
        try:
            fields = json.loads(files[MANIFEST_FILE])
            if fields["format"] > FORMAT:
                raise StorageError(
                    f"This release has format {fields['format']}, and this cfr-ray reads up to "
                    f"{FORMAT}. Upgrade cfr-ray."
                )
            return cls.model_validate(fields)
        except (ValidationError, ValueError, KeyError, TypeError) as error:
            raise StorageError(f"The release's {MANIFEST_FILE} is damaged: {error}") from None


@dataclass(frozen=True)
class Release:
    number: int
    manifest: Manifest
    artifacts: Artifacts

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(
            stage.model_copy(update={"release": stage.release or self.number})
            for stage in self.manifest.stages
        )

    def with_settings(self, choices: Choices) -> "Release":
        """The release as one call wants to run it. Its own data settings were for its own call."""
        own = self.manifest.settings.model_copy(update={"data": self.manifest.defaults.data})
        choices.allow_only(*_PER_CALL)
        settings = choices.resolve(own)[0]
        return replace(self, manifest=self.manifest.model_copy(update={"settings": settings}))

    def knowledge(self) -> Knowledge:
        manifest, weights = self.manifest, self.artifacts.weights
        return Knowledge(
            self.number,
            Router.load(self.artifacts.read(manifest.router, "the router")),
            {d.name: weights(d.expert, f"the expert {d.name}") for d in manifest.domains},
            weights(manifest.shared, "the shared weights") if manifest.shared else None,
            manifest.settings.generate.max_tokens,
        )
