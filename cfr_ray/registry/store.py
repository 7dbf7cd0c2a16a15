"""One agent in MLflow: a registered model whose versions are its releases."""

import json
import logging
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import yaml
from mlflow import MlflowClient
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException

from cfr_ray.config.verbosity import is_verbose
from cfr_ray.data.weights import Files
from cfr_ray.errors import (
    CfrError,
    DiskFullError,
    EndedError,
    InputError,
    NotFoundError,
    StorageError,
)
from cfr_ray.registry.artifacts import Artifacts, DiskShelf, MlflowShelf, Shelf
from cfr_ray.registry.embedded import (
    EXPERIMENT_PREFIX,
    artifact_root,
    compact,
    delete_spare_datasets,
    delete_version_tags,
    open_store,
)
from cfr_ray.registry.full_disk import full_disk
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import MANIFEST_FILE, Manifest, Release
from cfr_ray.registry.migration import Surroundings
from cfr_ray.registry.outcomes import PROMOTED, says_unserved, write_outcome
from cfr_ray.registry.permissions import check_manage, denied, is_denied, was_used
from cfr_ray.registry.recovery import (
    CHALLENGER_TAG,
    CHAMPIONS_TAG,
    recorded_challenger,
    recorded_champion,
    run_holding,
)
from cfr_ray.registry.unsupported import refuse_unsupported

CHAMPION, CHALLENGER = "champion", "challenger"
MANIFEST_TAG, ENDED_TAG = "cfr.manifest", "cfr.ended"
PURGED = " was purged."
"""How the reason in `ENDED_TAG` ends, if the release held a purged domain."""
PURGE_REASON = "a purge does not wait for a review"
_ARTIFACTS_TAG = "cfr.artifacts_run"

logger = logging.getLogger(__name__)


class Registry:
    """Whoever writes holds `lock()` and has called `create()`.

    Reading writes nothing, except to repair what was changed in MLflow's own pages.
    """

    def __init__(self, home: Home, agent: str) -> None:
        if home.is_export:
            raise InputError(f"{home.folder} is an export, which can only answer questions.")
        refuse_unsupported(home)
        self.home, self.agent, self.lock_name = home, agent, f"agent-{agent}"
        self._stored_manifests: dict[int, dict[str, Any] | None] = {}
        self._repairs = True
        if not is_verbose():
            for name in ("mlflow", "alembic"):
                logging.getLogger(name).setLevel(logging.ERROR)
            # It logs the SQL and the traceback of each error that it then raises.
            logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)

    def lock(self) -> AbstractContextManager[bool]:
        """On this machine. What runs on Ray takes `runtime.locks.changing`, which holds this."""
        return self.home.lock(self.lock_name)

    def command(self, *words: object) -> str:
        """Return a command that reaches this agent when it is pasted."""
        return self.home.command(self.agent, *words)

    @cached_property
    def tracking_uri(self) -> str:
        return self.home.server or open_store(self.home, self.agent)

    @contextmanager
    def mlflow(self) -> Iterator[MlflowClient]:
        try:
            yield self._client
        except (MlflowException, sqlite3.Error) as error:
            if not self.home.server and (full := full_disk(error, self.home, self.agent)):
                raise full from error
            if is_denied(error):
                raise denied(self.agent, error) from error
            # SQLAlchemy's errors quote the statement, and the database's own do not.
            reason = getattr(error.__cause__, "orig", error)
            raise StorageError(f"MLflow failed: {reason}") from error

    def exists(self) -> bool:
        return self._model() is not None

    def create(self) -> None:
        with self.mlflow() as client:
            name = EXPERIMENT_PREFIX + self.agent
            if client.get_experiment_by_name(name) is None:
                root = None if self.home.server else artifact_root(self.home, self.agent).as_uri()
                client.create_experiment(name, root)
            if self._model() is None:
                # Artifacts belong to the agent, not to one release. A run makes them browsable.
                run = client.create_run(self.experiment.experiment_id, run_name="artifacts").info
                client.set_terminated(run.run_id)
                try:
                    client.create_registered_model(self.agent, {_ARTIFACTS_TAG: run.run_id})
                except MlflowException as error:
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":
                        raise
                    if not self.exists():  # It does if another machine has just created it.
                        raise StorageError(
                            f"MLflow has a model {self.agent} that you may not read. Use another "
                            "--agent, or ask MLflow's admin for access."
                        ) from error

    def require_manage(self) -> None:
        """Refuse a user who may not delete, before a command that would stop halfway."""
        if self.home.server and self.exists():
            with self.mlflow() as client:
                check_manage(client, self.agent, self.artifacts_run)

    @cached_property
    def experiment(self) -> Any:
        with self.mlflow() as client:
            return client.get_experiment_by_name(EXPERIMENT_PREFIX + self.agent)

    @cached_property
    def shelf(self) -> Shelf:
        if self.home.server:
            return MlflowShelf(self.experiment.artifact_location, self.home.server)
        return DiskShelf(artifact_root(self.home, self.agent))

    @cached_property
    def artifacts_run(self) -> str:
        return str(self._model().tags.get(_ARTIFACTS_TAG) or self._untagged_artifacts_run)

    @cached_property
    def artifacts(self) -> Artifacts:
        return Artifacts(self.shelf, f"{self.artifacts_run}/artifacts")

    def aliases(self) -> dict[str, int]:
        """Return the aliases, completed where they were removed, or a move wrote only one."""
        return self._completed(self.stored_aliases())

    def _completed(self, stored: dict[str, int]) -> dict[str, int]:
        aliases = dict(stored if CHAMPION in stored else self._recorded_aliases(stored))
        champion, challenger = aliases.get(CHAMPION), aliases.get(CHALLENGER)
        if champion and (not challenger or self._replaces(champion, challenger)):
            aliases[CHALLENGER] = champion
        # Earlier versions wrote `challenger` first, also for an agent's first release.
        is_first = challenger and not champion and not self.tag(CHAMPIONS_TAG)
        if is_first and has_passed(self.version(aliases[CHALLENGER])):
            aliases[CHAMPION] = aliases[CHALLENGER]
        return aliases

    def stored_aliases(self) -> dict[str, int]:
        model = self._model()
        return {alias: int(number) for alias, number in model.aliases.items()} if model else {}

    def _recorded_aliases(self, stored: dict[str, int]) -> dict[str, int]:
        """Return the stored aliases, with those that the model's tags say it has lost."""
        if (model := self._model()) is None:
            return stored
        tags = model.tags
        if CHAMPIONS_TAG not in tags and (CHALLENGER in stored or tags.get(CHALLENGER_TAG) == "0"):
            return stored  # It has had no champion yet.
        live = [version for version in versions(self) if ENDED_TAG not in version.tags]
        found = {
            CHAMPION: recorded_champion(tags, live),
            CHALLENGER: recorded_challenger(tags, live),
        }
        return {alias: number for alias, number in found.items() if number} | stored

    def store_aliases(self) -> dict[str, int]:
        """Store the aliases as readers see them, and return them."""
        aliases, stored = self.aliases(), self.stored_aliases()
        for alias, number in aliases.items():
            if stored.get(alias) != number:
                self.point(alias, number)
        if CHAMPION in aliases and CHAMPION not in stored:
            logger.warning(
                "Agent %s had no champion alias in MLflow, so it is on release %d again.",
                self.agent,
                aliases[CHAMPION],
            )
        if CHAMPION in aliases:
            with self.mlflow() as client:
                version = client.get_model_version(self.agent, str(aliases[CHAMPION]))
                if says_unserved(version):
                    write_outcome(client, version, PROMOTED)
        return aliases

    def repaired_aliases(self) -> dict[str, int]:
        """Return the aliases. Restore removed ones, and record a promotion in MLflow's pages."""
        stored = self.stored_aliases()
        aliases = self._completed(stored)
        champion = aliases.get(CHAMPION)
        is_removed = CHAMPION not in stored and aliases != stored
        with suppress(NotFoundError):  # MLflow's pages can point an alias at any version.
            if is_removed or (champion and says_unserved(self.version(champion))):
                self._if_allowed(self._store_aliases_unless_locked)
        return aliases

    def _store_aliases_unless_locked(self) -> None:
        with self.home.lock(self.lock_name, wait=False) as held:
            if held:  # If not, whoever holds it stores them.
                self.store_aliases()

    def _if_allowed(self, write: Callable[[], None]) -> None:
        """Make a repair. A reader who may not write reads the same without it, so tries once."""
        try:
            if self._repairs:
                write()
        except (CfrError, OSError):
            self._repairs = False

    def _replaces(self, champion: int, challenger: int) -> bool:
        """A newer champion replaces the challenger, unless a purge made it beside that one."""
        if champion <= challenger:
            return False
        try:
            version = self.version(champion)
        except NotFoundError:  # MLflow's pages can point an alias at any version.
            return False
        if version.tags.get("review", "").endswith(PURGE_REASON):
            return self.manifest(version).parent == challenger
        return ENDED_TAG not in version.tags

    def tag(self, key: str) -> str | None:
        """Return a tag of the registered model. Those outlast every release."""
        model = self._model()
        return model.tags.get(key) if model else None

    def set_tag(self, key: str, value: str) -> None:
        with self.mlflow() as client:
            client.set_registered_model_tag(self.agent, key, value)

    def find(self, alias: str) -> Release | None:
        number = self.aliases().get(alias)
        return None if number is None else self.release(number)

    def head(self) -> Release | None:
        """What the next change builds on."""
        return self.find(CHALLENGER)

    def release(self, reference: int | str) -> Release:
        number = self.number(reference)
        version = self.version(number)
        if why := version.tags.get(ENDED_TAG):
            raise EndedError(f"Release {number} has ended: {why}", why.endswith(PURGED))
        return Release(number, self.manifest(version), self.artifacts)

    def version(self, number: int) -> Any:
        """Return MLflow's model version of a release, even of one that has ended."""
        with self.mlflow() as client:
            version = _unless_missing(client.get_model_version, self.agent, str(number))
        if version is None or MANIFEST_TAG not in version.tags:
            raise NotFoundError(f"Agent {self.agent} has no release {number}.")
        return version

    def manifest(self, version: Any) -> Manifest:
        files = self.artifacts.read(version.tags[MANIFEST_TAG], f"release {version.version}")
        read = partial(self.artifacts.read, what="an artifact")
        earlier = partial(self._manifests_before, int(version.version))
        return Manifest.load(files, Surroundings(read, earlier))

    def _manifests_before(self, number: int) -> Iterator[dict[str, Any]]:
        """Yield them as they were stored, the newest first, but for those that gc has deleted."""
        for earlier in range(number - 1, 0, -1):
            if earlier not in self._stored_manifests:
                try:
                    files = self.artifacts.read(self.version(earlier).tags[MANIFEST_TAG], "it")
                    self._stored_manifests[earlier] = json.loads(files[MANIFEST_FILE])
                except (NotFoundError, StorageError):
                    self._stored_manifests[earlier] = None
            if fields := self._stored_manifests[earlier]:
                yield fields

    def publish(
        self, manifest: Manifest, run_id: str, description: str, tags: dict[str, str]
    ) -> Release:
        """Add a model version. No alias moves."""
        tags = {MANIFEST_TAG: self.artifacts.write(manifest.dump()), **tags}
        model = manifest.dump() | _model_files(self.agent, tags[MANIFEST_TAG])
        self.shelf.write(f"{run_id}/artifacts/release", model)
        with self.mlflow() as client:
            version = client.create_model_version(
                self.agent, f"runs:/{run_id}/release", run_id, tags, description=description
            )
        return Release(int(version.version), manifest, self.artifacts)

    def point(self, alias: str, number: int | None) -> None:
        with self.mlflow() as client:
            if number is None:
                client.delete_registered_model_alias(self.agent, alias)
            else:
                client.set_registered_model_alias(self.agent, alias, str(number))

    def delete_version_tags(self, tags: Mapping[str, Sequence[str]]) -> None:
        """Delete tags by version. MLflow takes a transaction for each, and there are thousands."""
        pairs = [(version, key) for version, keys in tags.items() for key in keys]
        with self.mlflow() as client:
            if not self.home.server:
                delete_version_tags(self.home, self.agent, pairs)
                return
            for version, key in pairs:
                client.delete_model_version_tag(self.agent, version, key)

    def delete_runs(self, runs: list[str]) -> list[str]:
        """Delete runs for good, and return what stays of them."""
        with self.mlflow() as client:
            if self.home.server:
                for run in runs:
                    client.delete_run(run)
                in_bin = "Its runs are in the server's bin until `mlflow gc` is run there."
                return [in_bin] if runs else []
            for run in runs:
                client._tracking_client.store._hard_delete_run(run)  # As `mlflow gc` does.
        try:
            with self.mlflow():
                delete_spare_datasets(self.home)
                compact(self.home)
        except DiskFullError:
            return [
                f"Deleted rows in {self.home.database}, since its disk has no room to rebuild it. "
                "The next `gc` with room removes them."
            ]
        return []

    @cached_property
    def _client(self) -> MlflowClient:
        return MlflowClient(self.tracking_uri, self.tracking_uri)

    def _model(self) -> Any:
        if not (self.home.server or self.home.database.exists()):
            return None
        with self.mlflow() as client:
            try:
                model = _unless_missing(client.get_registered_model, self.agent)
            except MlflowException as error:
                if not is_denied(error) or was_used(client, self.agent):
                    raise
                return None  # If the model is there after all, `create` fails on its name.
        if model is not None and _ARTIFACTS_TAG not in model.tags:
            run = self._untagged_artifacts_run
            self._if_allowed(partial(self.set_tag, _ARTIFACTS_TAG, run))
        return model

    @cached_property
    def _untagged_artifacts_run(self) -> str:
        """The run with the agent's artifacts, found without the tag that names it."""
        with self.mlflow() as client:
            every = list(pages(client.search_model_versions, f"name = '{self.agent}'"))
            manifests = {v.tags[MANIFEST_TAG] for v in every if MANIFEST_TAG in v.tags}
            if (manifests or not every) and self.experiment:
                runs = pages(client.search_runs, [self.experiment.experiment_id], "", ViewType.ALL)
                if run := run_holding(manifests, runs, self.shelf):
                    return run
        if manifests:
            raise StorageError(
                f"The MLflow model {self.agent} has lost its tag {_ARTIFACTS_TAG}, and no run "
                "holds its artifacts. Restore them from a backup."
            )
        raise NotFoundError(f"The MLflow model {self.agent} is not an agent. Use another --agent.")

    def number(self, reference: int | str) -> int:
        aliases = self.repaired_aliases()
        if not aliases:
            place = "MLflow" if self.home.server else self.home.folder
            raise NotFoundError(
                f"Agent {self.agent} in {place} has learned nothing yet. Check --home and "
                f"--agent, or run: {self.command('learn', 'DATA')}"
            )
        if str(reference).isdecimal() and len(str(reference)) < 10:
            return int(reference)
        if reference == CHAMPION and CHAMPION not in aliases:
            waiting = aliases[CHALLENGER]
            raise NotFoundError(
                f"Agent {self.agent} has no champion, since no release has passed its review. "
                f"Release {waiting} waits: `{self.command('releases')}` says why, and "
                "`--release challenger` reads it. To serve it anyway, run: "
                + self.command("promote", waiting)
            )
        if reference not in aliases:
            known = ", ".join(f"{alias} ({number})" for alias, number in sorted(aliases.items()))
            raise NotFoundError(f"Agent {self.agent} has no release {reference}. It has: {known}.")
        return aliases[str(reference)]


def versions(registry: Registry) -> list[Any]:
    """MLflow's model versions, oldest first."""
    if not registry.exists():
        return []
    with registry.mlflow() as client:
        found = pages(client.search_model_versions, f"name = '{registry.agent}'")
        return sorted((v for v in found if MANIFEST_TAG in v.tags), key=lambda v: int(v.version))


def has_passed(version: Any) -> bool:
    """Return whether a model version passed its review."""
    return str(version.tags.get("review", "")).startswith("Passed")


def pages(search: Any, *arguments: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*arguments, page_token=token)
        yield from page
        if not (token := page.token):
            return


def _unless_missing(get: Any, *names: str) -> Any:
    try:
        return get(*names)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def _model_files(agent: str, manifest_checksum: str) -> Files:
    """An MLflow model that points at its release, so that no weights are stored twice."""
    flavor = {"loader_module": "cfr_ray.mlflow_model", "data": "release.json"}
    pointer = {"agent": agent, "manifest": manifest_checksum}
    return {
        "MLmodel": yaml.safe_dump({"flavors": {"python_function": flavor}}).encode(),
        "release.json": json.dumps(pointer).encode(),
    }
