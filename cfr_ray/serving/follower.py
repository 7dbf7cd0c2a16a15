"""Following an alias: each new release is loaded beside the old one, and swapped in whole."""

import logging
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.values import flatten
from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import CfrError, EndedError
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.releases import ReleaseReader

logger = logging.getLogger("ray.serve")


class _LocalCopy:
    """Checked weights on this node's disk, so that serving outlasts an MLflow outage.

    The file has no name, and goes when the last release that uses it does.
    """

    def __init__(self, weights: Weights) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._size = self._file.write(pickle.dumps(weights.read()))
        self._file.flush()

    def __call__(self) -> Files:
        files: Files = pickle.loads(os.pread(self._file.fileno(), self._size, 0))
        return files


def _ended(number: int, error: EndedError) -> str:
    cause = "a domain that it held was purged" if error.purged else "gc deleted it"
    return f"release {number} has ended: {cause}"


class Follower:
    def __init__(
        self,
        registry: ReleaseReader,
        reference: str,
        fallback: Release,
        adopt: Callable[[Release, ExpertSet], ExpertSet] | None = None,
    ) -> None:
        """A replica that starts during a fault serves `fallback`, the server's first release.

        If that has ended, it starts with no release, and `problems` says why.
        `adopt` is the last step of loading a release, and may refuse it.
        """
        self._registry, self._reference, self._adopt = registry, reference, adopt
        self._copies = weakref.WeakValueDictionary[str, _LocalCopy]()
        self.settings = fallback.manifest.settings
        asked = self.settings.generate.max_tokens
        self._max_tokens = (
            None if asked == fallback.manifest.defaults.generate.max_tokens else asked
        )
        """The server's own `--set generate.max_tokens`, which holds for every release."""
        stored = dict(flatten(fallback.manifest.defaults.model_dump()))
        self._limits = {
            key: value
            for key, value in flatten(self.settings.model_dump())
            if key.endswith("router.min_confidence") and value != stored.get(key)
        }
        """Likewise for its `router.min_confidence`."""
        self.problems: list[str] = []
        """Why the alias is not being followed. They are public, so they hold no address or name."""
        self.canary: ExpertSet | None = None
        """A waiting challenger, if `serve.canary` gives it a share of the champion's requests."""
        self.expert_set: ExpertSet | None = None
        """The release that answers. None if there is none that may."""
        self._loss: str | None = None
        """Why `expert_set` is None."""
        self.poll()
        if self.expert_set is None:
            if ended := self._ending(fallback.number):
                self._loss = _ended(fallback.number, ended)
                self.poll()
            else:
                self.expert_set = self._load(fallback)
                logger.warning("Serving release %d, with which the server began.", fallback.number)

    def poll(self) -> None:
        """Load what the aliases point to, and drop a release in memory that has been purged."""
        found = [self._follow()]
        if self.canary and (ended := self._ending(self.canary.release)) and ended.purged:
            self.canary = None
        if self.expert_set and (ended := self._ending(self.expert_set.release)):
            found.append((_ended(self.expert_set.release, ended), str(ended)))
            if ended.purged:
                self._loss = _ended(self.expert_set.release, ended)
                self.expert_set = None
        causes = dict(filter(None, found))
        if self.expert_set is None and self._loss:
            causes.setdefault(self._loss, "")
        state = "Still serving the earlier release" if self.expert_set else "Serving no release"
        for problem in causes.keys() - self.problems:
            logger.warning("%s: %s. %s", state, problem, causes[problem])
        self.problems = [*causes]

    def _follow(self) -> tuple[str, str] | None:
        """Return the problem and its cause, if a release cannot be loaded."""
        problem = f"cannot read {self._reference} from MLflow"
        try:
            number = loading = self._registry.number(self._reference)
            waiting = self._waiting(number)
            if self.canary and self.canary.release == number:  # It has been promoted.
                self.expert_set = self.canary
            if self.canary and self.canary.release != waiting:
                self.canary = None
            if self.expert_set is None or number != self.expert_set.release:
                problem = f"cannot load release {number}"
                self.expert_set = self._load(self._registry.release(number))
                logger.info("Serving release %d.", number)
            if waiting and self.canary is None:
                problem, loading = f"cannot load the challenger, release {waiting}", waiting
                self.canary = self._load(self._registry.release(waiting))
                logger.info("Release %d is the canary.", waiting)
        except EndedError as error:
            return _ended(loading, error), str(error)
        except Exception as error:
            return problem, str(error)
        return None

    def _ending(self, number: int) -> EndedError | None:
        """Return how a release has ended. None if it has not, or if MLflow cannot say."""
        with suppress(Exception):  # `_follow` reports an outage.
            try:
                self._registry.release(number)
            except EndedError as error:
                return error
        return None

    def _waiting(self, champion: int) -> int | None:
        if not self.settings.serve.canary or self._reference != "champion":
            return None
        challenger = self._registry.number("challenger")
        return challenger if challenger > champion else None

    def _load(self, release: Release) -> ExpertSet:
        new = release.manifest.settings
        if new.models != self.settings.models:
            raise CfrError("It has another backbone or embedder. Restart the server.")
        if self._limits:
            release = release.with_settings(RequestedSettings({}, self._limits))
        expert_set = release.expert_set()
        experts = {name: self._local(expert) for name, expert in expert_set.experts.items()}
        max_tokens = self._max_tokens or expert_set.max_tokens
        expert_set = replace(expert_set, experts=experts, max_tokens=max_tokens)
        return self._adopt(release, expert_set) if self._adopt else expert_set

    def _local(self, weights: Weights) -> Weights:
        copy = self._copies.get(weights.checksum) or _LocalCopy(weights)
        self._copies[weights.checksum] = copy
        return Weights(weights.checksum, copy, weights.shared and self._local(weights.shared))
