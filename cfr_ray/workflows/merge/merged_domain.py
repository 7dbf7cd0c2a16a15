"""The domain that takes the place of several: all of it but its trained weights."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.labels import key_of
from cfr_ray.data.weights import Files
from cfr_ray.errors import InputError
from cfr_ray.extraction.schema import dumped, merged
from cfr_ray.heads.calibration import Calibration
from cfr_ray.heads.head import HeadKind
from cfr_ray.heads.ledger import Ledger
from cfr_ray.heads.moments import HeadMoments, described_head
from cfr_ray.heads.readout import Readout
from cfr_ray.registry.manifest import Domain, Part, Release, Stage, StoredTest
from cfr_ray.registry.scoring import scorer_of
from cfr_ray.routing.merging import merged_moments
from cfr_ray.routing.moments import dump_moments, load_moments
from cfr_ray.routing.pins import dump_pins, load_pins
from cfr_ray.stages.store import History, NewExpert, store_domain


@dataclass(frozen=True)
class MergedDomain:
    base: Release
    members: Sequence[Domain]
    name: str
    scoring: dict[str, Any]
    """The `scorer` and `tolerance` that the call gives."""

    @property
    def is_trained(self) -> bool:
        return all(member.is_trained for member in self.members)

    @property
    def by_head(self) -> bool:
        all_by_head = all(readout.head for readout in self._answerings)
        return all_by_head or not self.is_trained

    def obstacle(self) -> str | None:
        if self.by_head and None in self._head_kinds:
            head = next(member.name for member in self.members if not member.is_trained)
            return f"{head} has only a head, and another has none. Learn it with expert.kind=lora"
        if self.by_head and len(self._head_kinds) > 1:
            return (
                "their heads are of different kinds, since only some give several labels or come "
                "from an earlier version. Learn those again with --replace"
            )
        scorers = {scorer_of(member) for member in self.members if member.tests}
        if len(scorers) > 1 and "scorer" not in self.scoring:
            return "they have different scorers. Choose one for all with --set data.scorer=NAME"
        return None

    def check(self) -> list[str]:
        """Refuse what cannot be merged, and return warnings."""
        if obstacle := self.obstacle():
            names = " and ".join(member.name for member in self.members)
            raise InputError(f"{names} cannot be merged: {obstacle}.")
        warnings = []
        for member, readout in zip(self.members, self._answerings, strict=True):
            if member.is_trained and not self.is_trained:
                warnings.append(f"{member.name}'s LoRA is left out, since another has only a head.")
            elif readout.head and not self.by_head:
                warnings.append(f"{member.name} answered by its head, and now by the merged LoRA.")
            if readout.choices and self.is_trained and not self._choices:
                warnings.append(f"{member.name}'s answers are no longer held to its closed set.")
            if readout.schema and not self._schema:
                warnings.append(f"{member.name}'s answers are no longer held to its schema.")
        return warnings

    def store(self, weights: Files | None) -> Domain:
        """`weights` are its trained expert, if it has one."""
        moments = dump_moments(merged_moments([*map(load_moments, self._files)]))
        moments |= dump_pins([*map(load_pins, self._files)])
        joint = reduce(add, map(History.of, self.members))
        descriptions = "; ".join(each.description for each in self.members if each.description)
        history = replace(
            joint,
            tests=tuple(map(self._rescored, joint.tests)),
            description=descriptions[:1000] or None,
            parts=joint.parts | {each.name: _as_part(each) for each in self.members},
        )
        expert, spec = (
            NewExpert(weights, self._answering(), moments, None, self._head_files()),
            self.base.manifest.settings.spec,
        )
        return store_domain(
            self.base.artifacts, self.name, expert, history, classifies=spec.classifies
        )

    def stages(self) -> list[Stage]:
        """As if it had been learned with the last of its members, at their joint accuracy."""
        rows = {member.name: member.score.rows if member.score else 0 for member in self.members}
        stages = []
        for stage in self.base.stages:
            accuracy = {name: each for name, each in stage.accuracy.items() if name not in rows}
            if is_whole := rows.keys() <= stage.accuracy.keys():
                known = [
                    (a, rows[n]) for n in rows if rows[n] and (a := stage.accuracy[n]) is not None
                ]
                total = sum(count for _, count in known)
                accuracy[self.name] = (
                    sum(a * count for a, count in known) / total if total else None
                )
            if stage.learned not in rows or is_whole:
                learned = self.name if stage.learned in rows else stage.learned
                stages.append(Stage(release=stage.release, learned=learned, accuracy=accuracy))
        return stages

    @cached_property
    def _files(self) -> list[Files]:
        return [self.base.moments(member).read() for member in self.members]

    @cached_property
    def _answerings(self) -> list[Readout]:
        return [*map(self.base.readout, self.members)]

    @cached_property
    def _head(self) -> HeadMoments | None:
        if len(self._head_kinds) > 1 or None in self._head_kinds:
            return None
        heads = (HeadMoments.load(self.base.head_files(member)) for member in self.members)
        return reduce(add, filter(None, heads))

    @cached_property
    def _head_kinds(self) -> set[HeadKind | None]:
        """None stands for a member that has no head's moments."""
        kinds: set[HeadKind | None] = set()
        for member, readout in zip(self.members, self._answerings, strict=True):
            described = None if readout.head else described_head(self.base.head_files(member))
            kinds.add(readout.head.kind if readout.head else described and described[0])
        return kinds

    def _head_files(self) -> Files | None:
        """The members' centres follow each other in the merged moments, so their ledgers shift."""
        if self._head is None:
            return None
        joined, before = Ledger(), Counter[str]()
        for member, files in zip(self.members, self._files, strict=True):
            ledger = Ledger.load(self.base.head_files(member))
            for view, moments in load_moments(files).items():
                if moments.groups:
                    count = len(moments.groups.counts)
                    ledger = ledger.with_centres_moved(view, before[view] + np.arange(count))
                    before[view] += count
            joined += ledger
        return self._head.dump() | joined.dump()

    @property
    def _choices(self) -> tuple[str, ...]:
        if not (self.is_trained and all(each.choices for each in self._answerings)):
            return ()
        return tuple({key_of(c): c for each in self._answerings for c in each.choices}.values())

    def _answering(self) -> Readout:
        """Its calibration is the mean of those that were fitted to the same kind of expert."""
        alike = [each for each in self._answerings if bool(each.head) == self.by_head]
        of_answers, head = _mean([each.calibration for each in alike]), None
        of_labels = _mean([each.label_calibration for each in alike])
        renamed = {old: new for each in self._answerings for old, new in each.renamed.items()}
        if self.by_head and self._head:
            with threadpool_limits(1):
                head = self._head.solve()
        if not self.is_trained:
            return Readout(head, (), of_answers, of_labels)
        return Readout(head, self._choices, of_answers, of_labels, renamed, self._schema)

    @property
    def _schema(self) -> str | None:
        schemas = [json.loads(each.schema) for each in self._answerings if each.schema]
        return dumped(reduce(merged, schemas)) if len(schemas) == len(self.members) else None

    def _rescored(self, test: StoredTest) -> StoredTest:
        return test.model_copy(
            update={"data": DataSettings(**test.data.model_dump() | self.scoring)}
        )


def _mean(calibrations: Sequence[Calibration | None]) -> Calibration | None:
    fitted = [each for each in calibrations if each]
    return Calibration(*np.mean(fitted, 0).tolist()) if fitted else None


def _as_part(member: Domain) -> Part:
    return Part(tests=tuple(test.checksum for test in member.tests))
