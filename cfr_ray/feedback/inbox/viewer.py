"""The part of a log that the holder of a key with domains may read."""

from collections.abc import Collection
from typing import Protocol

from cfr_ray.feedback.log.lines import LoggedRequest
from cfr_ray.feedback.log.reading import Log
from cfr_ray.inference.expert_set import BASE


class Viewer(Protocol):
    @property
    def domains(self) -> Collection[str] | None:
        """None stands for every domain."""

    def sees(self, request: LoggedRequest) -> bool: ...


def visible_part(log: Log, viewer: Viewer) -> Log:
    """Return the log without what belongs to other domains.

    A request that feedback has moved to another domain is left out too.
    So are the log's warnings, since they count and name what everyone sent.
    """
    if viewer.domains is None:
        return log
    moved_to: dict[tuple[str, int], str | None] = {}
    for said in log.feedback:
        if said.expert or said.good or said.replaces:
            moved_to[said.id, said.index] = said.expert
    reached = {None, BASE, *viewer.domains}

    def visible(requests: list[LoggedRequest]) -> list[LoggedRequest]:
        return [r for r in requests if viewer.sees(r) and moved_to.get((r.id, r.index)) in reached]

    requests, older = visible(log.requests), visible(log.older)
    keys = {(request.id, request.index) for request in (*requests, *older)}
    feedback = [said for said in log.feedback if (said.id, said.index) in keys]
    return Log(requests, older, feedback, log.written)
