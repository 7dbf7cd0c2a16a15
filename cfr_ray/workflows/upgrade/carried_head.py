"""Moving a domain's head, routing and test record to another agent, with no data.

They read only the embedders' features, so they hold under any backbone.
"""

from dataclasses import dataclass, replace

from threadpoolctl import threadpool_limits

from cfr_ray.config.settings import Settings
from cfr_ray.heads.ledger import Ledger
from cfr_ray.heads.moments import HeadMoments, described_head
from cfr_ray.heads.readout import Readout
from cfr_ray.registry.artifacts import Artifacts
from cfr_ray.registry.manifest import Domain, Part, Release, StoredTest
from cfr_ray.registry.scoring import read_record
from cfr_ray.routing.moments import PackedMoments, dump_moments, load_moments
from cfr_ray.routing.pins import dump_pins, load_pins
from cfr_ray.routing.router import kind_of
from cfr_ray.stages.store import History, NewExpert, store_domain

_BACKBONE_VIEW = "prompt"


@dataclass(frozen=True)
class CarriedHead:
    release: Release
    domain: Domain
    views: frozenset[str]
    new: Settings

    @classmethod
    def of(cls, release: Release, domain: Domain, new: Settings) -> "CarriedHead | None":
        """None unless it has a head on the embedders' features. That may have lost to its LoRA."""
        if not release.manifest.settings.spec.has_heads:
            return None
        files = release.moments(domain).read()
        views = frozenset(PackedMoments(files)) - {_BACKBONE_VIEW}
        of_backbone = release.manifest.settings.router.needs_backbone(images="image" in views)
        if of_backbone or described_head(release.head_files(domain)) is None:
            return None
        return cls(release, domain, views, new)

    @property
    def obstacle(self) -> str | None:
        """Why the new agent cannot take it."""
        if not self.new.spec.has_heads:
            return f"{self.new.spec.title} has no such heads"
        if changed := self._other_embedder(images="image" in self.views):
            return changed
        router = kind_of(self.new.router)
        view = _BACKBONE_VIEW if router.reads_prompt else router.required_view()
        if view and view not in self.views:
            return f"router.kind={self.new.router.kind} reads the {view} view, which needs its data"
        return None

    def store(self, artifacts: Artifacts) -> Domain:
        """Write it into the new agent, without all that came from the old backbone."""
        old, files = self.domain, self.release.moments(self.domain).read()
        moments = {view: each for view, each in load_moments(files).items() if view in self.views}
        readout = replace(self.release.readout(old), choices=(), renamed={})
        head_files = self.release.head_files(old)
        sums = HeadMoments.load(head_files)
        assert sums is not None
        if readout.head is None:  # The stored calibration is its LoRA's.
            with threadpool_limits(1):
                readout = Readout(sums.solve())
        routing = dump_moments(moments) | dump_pins([load_pins(files)])
        head = sums.dump() | Ledger.load(head_files).dump()
        expert = NewExpert(None, readout, routing, None, head)
        carried = {"carried": True, "corrections": None}
        history = replace(
            History.of(old),
            trainings=tuple(each.model_copy(update=carried) for each in old.trainings),
            tests=tuple(filter(None, (self._test(test, artifacts) for test in old.tests))),
            longest_answer=0,
            parts=dict.fromkeys(old.parts, Part(tests=())),
        )
        return store_domain(artifacts, old.name, expert, history, classifies=False)

    def _test(self, stored: StoredTest, artifacts: Artifacts) -> StoredTest | None:
        """None if its rows have images whose features the new agent would compute otherwise."""
        old = read_record(self.release, self.domain.name, stored)
        images = "image" in old.features
        if self._other_embedder(images=images) or self.new.router.needs_backbone(images=images):
            return None
        features = {view: rows for view, rows in old.features.items() if view != _BACKBONE_VIEW}
        record = replace(old, features=features, answers=[{} for _ in old.references])
        files = {"features": record.dump_features(), "answers": record.dump_answers()}
        return stored.model_copy(update={key: artifacts.write(files[key]) for key in files})

    def _other_embedder(self, *, images: bool) -> str | None:
        new = self.new.router.embedders
        for key, value in self.release.manifest.settings.router.embedders.items():
            if value != new[key] and (images or key.startswith("text")):
                return f"it needs router.{key}={value}, and the new agent has {new[key] or 'null'}"
        return None
