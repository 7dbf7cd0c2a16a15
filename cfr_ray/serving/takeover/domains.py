"""What the ingress knows of the served release's domains, and the names of tasks among them."""

import hashlib
import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cfr_ray.data.sample import Sample
from cfr_ray.data.sources import check_name
from cfr_ray.errors import InputError
from cfr_ray.inference.lineage import Lineage
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.protocol import ReplicaState

SHARED_TASK = "general"
"""The task of requests under `auto` that have no system prompt, and that no domain takes."""
_FRESH_SECONDS = 0.25


@dataclass(frozen=True)
class Domains:
    release: int = 0
    """0 while no replica answers."""
    names: frozenset[str] = frozenset()
    """Those that every replica has."""
    merged_into: Mapping[str, str] = field(default_factory=dict)
    has_routed: bool = False
    """Whether any of them takes requests under `auto`."""
    barred: frozenset[str] = frozenset()
    """Those that must stay away from the teacher."""
    lineages: Mapping[str, Lineage] = field(default_factory=dict)
    """Of each domain that any replica has, in the newest release that has it."""

    @classmethod
    def of(cls, states: Sequence[ReplicaState]) -> "Domains":
        if not (ready := [state for state in states if state.release]):
            return cls()
        ready.sort(key=lambda state: state.release or 0)
        return cls(
            ready[0].release or 0,
            frozenset(ready[0].experts).intersection(*(state.experts for state in ready)),
            {old: new for state in ready for old, new in state.merged_into.items()},
            any(set(state.experts) - set(state.by_name) for state in ready),
            frozenset(name for state in ready for name in state.barred),
            {name: each for state in ready for name, each in state.lineages.items()},
        )

    def current(self, name: str) -> str:
        """Return the name under which a domain answers now, after any merge."""
        return self.merged_into.get(name, name)


class ServedDomains:
    """Asks the replicas a few times a second at most."""

    def __init__(self, dispatcher: Dispatcher, barred: Iterable[str]) -> None:
        """A new release may add to the `barred` domains. Only a restart lifts a bar."""
        self._dispatcher = dispatcher
        self._domains, self._read_at = Domains(barred=frozenset(barred)), -math.inf

    async def read(self) -> Domains:
        if time.monotonic() - self._read_at > _FRESH_SECONDS:
            served = Domains.of(await self._dispatcher.recent_states())
            self._domains = replace(served, barred=served.barred | self._domains.barred)
            self._read_at = time.monotonic()
        return self._domains


def task_of_model(model: str, taken: Iterable[str] = ()) -> str:
    """Return the model's name if a domain can have it, or else its letters and a checksum.

    A domain cannot have a name that differs only by letter case from one that is `taken`.
    """
    alike = {name for name in taken if name.casefold() == model.casefold()}
    try:
        if model in alike or not alike:
            return check_name(model, "domain")
    except InputError:
        pass
    letters = re.sub(r"[^A-Za-z0-9_]+", "-", model)[:60].strip("-")
    start = letters if letters[:1].isalpha() else f"model-{letters}".rstrip("-")
    return f"{start}-{_checksum(model)}"


def task_of_prompt(sample: Sample) -> str | None:
    """Return the task that a system prompt names. The name shows nothing of the prompt."""
    prompt = "\n".join(turn.text for turn in sample.turns if turn.role == "system").strip()
    return f"prompt-{_checksum(prompt)}" if prompt else None


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
