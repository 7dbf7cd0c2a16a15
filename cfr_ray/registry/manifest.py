"""A release as it is stored: plain JSON that names its artifacts by checksum."""

import hashlib
import json
from dataclasses import dataclass, replace

from pydantic import BaseModel, ValidationError

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import STORED, DataSettings, DomainSettings, Settings
from cfr_ray.data.checking import Checker, Reader
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import Source
from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import NotFoundError, StorageError
from cfr_ray.evaluation.record import HeldOut, Score
from cfr_ray.heads.readout import Readout
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.lineage import Lineage
from cfr_ray.registry.artifacts import Artifacts
from cfr_ray.registry.migration import FORMAT, Surroundings, migrated_manifest
from cfr_ray.results import Corrections
from cfr_ray.routing.router import Router, kind_of, solve_stored

MANIFEST_FILE = "manifest.json"


class StoredSource(BaseModel, frozen=True):
    uri: str
    is_tree: bool
    split: str | None
    marked: str | None = None

    @classmethod
    def of(cls, source: Source) -> "StoredSource":
        uri = str(source.location)
        return cls(uri=uri, is_tree=source.is_tree, split=source.split, marked=source.marked)


class StoredTest(BaseModel, frozen=True):
    """A test set: where to read it again, and its record."""

    sources: tuple[StoredSource, ...]
    """Empty for rows that a Python caller passed."""
    data: DataSettings
    checksum: str
    features: str
    answers: str
    model_labelled: int = 0
    """How many of its answers a model gave."""

    @property
    def source(self) -> str:
        """Where its rows came from, for messages."""
        return self.sources[0].uri if self.sources else "its table from Python"

    @property
    def was_deleted(self) -> bool:
        """Whether its rows were uploaded for a job, and have gone with that job."""
        places = (Location.of(source.uri) for source in self.sources)
        return any(each.upload and not (each.is_file() or each.is_folder()) for each in places)

    def read_again(self, read: Reader) -> Rows | None:
        """The test rows, unless their files have gone or changed.

        If rows past the backbone's limits were skipped, `read` must apply those limits too.
        """
        sources = [Source(Location.of(s.uri), s.is_tree, s.split, s.marked) for s in self.sources]
        rows = Checker(self.data, read).test_rows(sources)
        return rows if len(rows) and rows.checksum == self.checksum else None


class StoredCorrections(BaseModel, frozen=True):
    """What `--replace` needs in order to make some corrections again."""

    rows: int
    new_answers: tuple[str, ...] | None = None
    """The labels that they added to the domain, if that is known."""
    kept: str | None = None
    """For a head: the artifact with their features, answers and ledger."""


class StoredTraining(BaseModel, frozen=True):
    """One body of data that went into a domain."""

    uri: str
    checksum: str
    settings: DomainSettings
    seconds: float = 0.0
    """How long its steps took."""
    corrections: StoredCorrections | None = None
    """Set if its rows were corrections."""
    enrolled: bool = False
    """Whether its expert came from `--adapter`, so that its rows taught only the router."""
    carried: bool = False
    """Whether `upgrade` brought its head from another agent, and never saw its rows."""
    comparable: bool = True
    """If not, an older version learned it, and the same settings may now give another expert."""
    settings_lost: bool = False
    """Whether `settings` are the agent's defaults, since the release with its own had ended."""
    forgotten: int = 0
    """How many of its rows `forget --rows` has taken out again."""
    relabelled: int = 0
    """How often `relabel` has changed the domain since."""
    model_labelled: int = 0
    """How many of its answers a model gave."""
    logged: tuple[float, float] | None = None
    """If a server took its rows from its log: the times of the first line and of the last."""

    @property
    def is_edited(self) -> bool:
        """Whether its file would now teach what was undone."""
        return bool(self.forgotten or self.relabelled)


class Part(BaseModel, frozen=True):
    """A domain that was merged into another. Requests may still name it."""

    tests: tuple[str, ...]
    """By checksum."""
    score: Score | None = None


class Paired(BaseModel, frozen=True):
    """The accuracy of the champion's expert and of a new one, in percent, on the same rows."""

    champion: str
    """The checksum of the champion's expert."""
    rows: str
    """Which they were, as in "300 new rows"."""
    before: float
    after: float


class Domain(BaseModel, frozen=True):
    name: str
    rows: int
    trainings: tuple[StoredTraining, ...]
    weights: str | None
    """Its trained expert, such as a LoRA. A domain that has only a head has none."""
    moments: str
    head_moments: str | None = None
    """What its head is solved from, with the ledger of its rows. A LoRA may have them too."""
    tests: tuple[StoredTest, ...] = ()
    score: Score | None = None
    description: str | None = None
    readout: str | None = None
    """Its head or closed set, and its calibration."""
    by_head: bool = False
    parts: dict[str, Part] = {}
    needs_image: bool = False
    """Whether every training row had an image."""
    longest_answer: int = 0
    """The tokens of its longest training answer, or 0 if it was not tokenised."""
    held_out: HeldOut | None = None
    """How its expert did on training rows that it had not seen."""
    paired: tuple[Paired, ...] = ()
    """For the review, where the champion was not scored on the rows that measure this expert."""

    @property
    def model_labelled(self) -> int:
        """How many of its `rows` have an answer that a model gave."""
        return sum(max(0, each.model_labelled - each.forgotten) for each in self.trainings)

    @property
    def model_labelled_tests(self) -> int:
        """The same for its test rows."""
        return sum(test.model_labelled for test in self.tests)

    @property
    def is_trained(self) -> bool:
        return self.weights is not None

    @property
    def none(self) -> str | None:
        """The answer that meant "out of scope" in its data."""
        return next(filter(None, (t.settings.data.none for t in reversed(self.trainings))), None)

    @property
    def expert(self) -> str:
        """The checksum that names its expert: of its weights, or else of its head."""
        checksum = self.weights or self.readout
        assert checksum is not None
        return checksum

    @property
    def lineage(self) -> Lineage:
        first = self.trainings[0]
        start = (first.checksum, first.settings.model_dump_json(), first.relabelled)
        origin = repr((start, sorted(self.parts), self.by_head))
        return Lineage(hashlib.sha256(origin.encode()).hexdigest()[:16], len(self.trainings))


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
    corrections: Corrections | None = None

    def domain(self, name: str) -> Domain | None:
        return next((domain for domain in self.domains if domain.name == name), None)

    @property
    def merged_into(self) -> dict[str, str]:
        """From the names that are no longer a domain's to those that took their place."""
        return {old: d.name for d in self.domains for old in d.parts if old != d.name}

    @property
    def uses_backbone(self) -> bool:
        """If not, only a request for `base`, or for a shape that no label has, needs it."""
        router = self.settings.router
        to_route = router.needs_backbone(images=False) or kind_of(router).reads_prompt
        generates = any(each.is_trained and not each.by_head for each in self.domains)
        return to_route or generates or router.unfamiliar == "base"

    def checksums(self) -> set[str]:
        """Every artifact that the release needs."""
        tests = [test for domain in self.domains for test in domain.tests]
        trainings = [training for domain in self.domains for training in domain.trainings]
        return {
            *filter(None, (self.router, self.shared)),
            *(t.corrections.kept for t in trainings if t.corrections and t.corrections.kept),
            *(digest for domain in self.domains for digest in (domain.expert, domain.moments)),
            *(domain.readout for domain in self.domains if domain.readout),
            *(domain.head_moments for domain in self.domains if domain.head_moments),
            *(digest for test in tests for digest in (test.features, test.answers)),
        }

    def dump(self) -> Files:
        return {MANIFEST_FILE: self.model_dump_json(indent=1).encode()}

    @classmethod
    def load(cls, files: Files, around: Surroundings | None = None) -> "Manifest":
        try:
            fields = migrated_manifest(json.loads(files[MANIFEST_FILE]), around or Surroundings())
            return cls.model_validate(fields, context=STORED)
        except (ValidationError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise StorageError(f"The release's {MANIFEST_FILE} is damaged: {error}") from None


@dataclass(frozen=True)
class Release:
    number: int
    manifest: Manifest
    artifacts: Artifacts
    is_export: bool = False

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(
            stage.model_copy(update={"release": stage.release or self.number})
            for stage in self.manifest.stages
        )

    def require_domain(self, name: str) -> Domain:
        if domain := self.manifest.domain(name):
            return domain
        known = ", ".join(each.name for each in self.manifest.domains) or "nothing"
        into = self.manifest.merged_into.get(name)
        fate = (
            f"It was merged into {into}, and cannot be taken out." if into else f"It knows {known}."
        )
        raise NotFoundError(f"Release {self.number} has no domain {name!r}. {fate}")

    def with_settings(self, requested: RequestedSettings) -> "Release":
        """The release under one call's settings, without the `data.*` ones of its `learn`."""
        own = self.manifest.settings.model_copy(update={"data": self.manifest.defaults.data})
        # A call adds to the stored bars on the teacher, and lifts none.
        teacher = requested.teacher(self.manifest.defaults.teacher)
        settings = requested.resolve(own)[0].model_copy(update={"teacher": teacher})
        return replace(self, manifest=self.manifest.model_copy(update={"settings": settings}))

    def expert_set(self) -> ExpertSet:
        manifest = self.manifest
        return ExpertSet(
            self.number,
            self.router(),
            {domain.name: self.expert(domain) for domain in manifest.domains},
            manifest.settings.generate.max_tokens,
            {domain.name: self.readout(domain) for domain in manifest.domains},
            manifest.settings.router.refusal,
            manifest.settings.spec.classifies,
            tuple(
                domain.name for domain in manifest.domains if domain.by_head and domain.is_trained
            ),
            manifest.merged_into,
            {domain.name: domain.longest_answer for domain in manifest.domains},
            {domain.name for domain in manifest.domains if domain.needs_image},
            {d.name: manifest.settings.router_for(d.name).min_confidence for d in manifest.domains},
            {domain.name: domain.lineage for domain in manifest.domains},
        )

    @property
    def stores_router(self) -> bool:
        """Only a release that may soon be served stores it. The moments give it again."""
        return self.is_export or self.manifest.router in self.artifacts.checksums()

    def router(self) -> Router:
        if not self.stores_router:
            moments = {domain.name: self.moments(domain) for domain in self.manifest.domains}
            return solve_stored(moments, self.manifest.settings)
        files = self.artifacts.read(self.manifest.router, "the router")
        return Router.load(files, self.manifest.settings.router)

    def readout(self, domain: Domain) -> Readout:
        if domain.readout is None:
            return Readout()
        return Readout.load(self.artifacts.read(domain.readout, f"the expert {domain.name}"))

    def expert(self, domain: Domain) -> Weights:
        weights, shared = self.artifacts.weights, self.manifest.shared
        own = weights(domain.expert, f"the expert {domain.name}")
        return replace(own, shared=weights(shared, "the shared weights") if shared else None)

    def moments(self, domain: Domain) -> Weights:
        return self.artifacts.weights(domain.moments, f"the moments of {domain.name}")

    def head_moments(self, domain: Domain) -> Weights | None:
        if domain.head_moments is None:
            return None
        return self.artifacts.weights(domain.head_moments, f"the moments of {domain.name}")

    def head_files(self, domain: Domain) -> Files:
        """Empty for a domain that has no head's moments."""
        stored = self.head_moments(domain)
        return stored.read() if stored else {}
