"""One agent in MLflow: a registered model whose versions are its releases."""

import json
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import yaml
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from cfr_ray.config.verbosity import is_verbose
from cfr_ray.data.weights import Files
from cfr_ray.errors import EndedError, InputError, NotFoundError, StorageError
from cfr_ray.registry.artifacts import Artifacts, DiskShelf, MlflowShelf, Shelf
from cfr_ray.registry.embedded import EXPERIMENT_PREFIX, artifact_root, compact, open_store
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Manifest, Release
from cfr_ray.registry.unsupported import refuse_unsupported

CHAMPION, CHALLENGER = "champion", "challenger"
MANIFEST_TAG, ENDED_TAG = "cfr.manifest", "cfr.ended"
PURGED = " was purged."
"""How the reason in `ENDED_TAG` ends, if the release held a purged domain."""
_ARTIFACTS_TAG = "cfr.artifacts_run"


class Registry:
    """Reading creates nothing. Whoever writes holds `lock()` and has called `create()`."""

    def __init__(self, home: Home, agent: str) -> None:
        if home.is_export:
            raise InputError(f"{home.folder} is an export, which can only answer.")
        refuse_unsupported(home)
        self.home, self.agent, self.lock_name = home, agent, f"agent-{agent}"
        if not is_verbose():
            for name in ("mlflow", "alembic"):
                logging.getLogger(name).setLevel(logging.ERROR)

    def lock(self) -> AbstractContextManager[bool]:
        """On this machine. What runs on Ray takes `runtime.locks.changing`, which holds this."""
        return self.home.lock(self.lock_name)

    @cached_property
    def tracking_uri(self) -> str:
        return self.home.server or open_store(self.home)

    @contextmanager
    def mlflow(self) -> Iterator[MlflowClient]:
        try:
            yield self._client
        except MlflowException as error:
            raise StorageError(f"MLflow failed: {error.message}") from error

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
                client.create_registered_model(self.agent, {_ARTIFACTS_TAG: run.run_id})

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
        return str(self._model().tags[_ARTIFACTS_TAG])

    @cached_property
    def artifacts(self) -> Artifacts:
        return Artifacts(self.shelf, f"{self.artifacts_run}/artifacts")

    def aliases(self) -> dict[str, int]:
        model = self._model()
        aliases = {alias: int(number) for alias, number in model.aliases.items()} if model else {}
        # With no challenger, the next change builds on the champion.
        return {CHALLENGER: aliases[CHAMPION]} | aliases if CHAMPION in aliases else aliases

    def find(self, alias: str) -> Release | None:
        number = self.aliases().get(alias)
        return None if number is None else self.release(number)

    def head(self) -> Release | None:
        """What the next change builds on."""
        return self.find(CHALLENGER)

    def release(self, reference: int | str) -> Release:
        number = self.number(reference)
        with self.mlflow() as client:
            version = _unless_missing(client.get_model_version, self.agent, str(number))
        if version is None or MANIFEST_TAG not in version.tags:
            raise NotFoundError(f"Agent {self.agent} has no release {number}.")
        if why := version.tags.get(ENDED_TAG):
            raise EndedError(f"Release {number} has ended: {why}", why.endswith(PURGED))
        files = self.artifacts.read(version.tags[MANIFEST_TAG], f"release {number}")
        return Release(number, Manifest.load(files), self.artifacts)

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

    def delete_runs(self, runs: list[str]) -> bool:
        """Return whether they are gone for good. A server only moves them to its bin."""
        with self.mlflow() as client:
            if self.home.server:
                for run in runs:
                    client.delete_run(run)
                return not runs
            for run in runs:
                client._tracking_client.store._hard_delete_run(run)  # As `mlflow gc` does.
        compact(self.home)
        return True

    @cached_property
    def _client(self) -> MlflowClient:
        return MlflowClient(self.tracking_uri, self.tracking_uri)

    def _model(self) -> Any:
        if not (self.home.server or self.home.database.exists()):
            return None
        with self.mlflow() as client:
            model = _unless_missing(client.get_registered_model, self.agent)
        if model is not None and _ARTIFACTS_TAG not in model.tags:
            raise NotFoundError(f"The MLflow model {self.agent} is no agent. Use another --agent.")
        return model

    def number(self, reference: int | str) -> int:
        aliases = self.aliases()
        if not aliases:
            place = "MLflow" if self.home.server else self.home.folder
            raise NotFoundError(
                f"Agent {self.agent} in {place} has learned nothing yet. Run `cfr learn DATA`, or "
                "check --home and --agent."
            )
        if str(reference).isdecimal() and len(str(reference)) < 10:
            return int(reference)
        if reference not in aliases:
            known = ", ".join(f"{alias} ({number})" for alias, number in sorted(aliases.items()))
            raise NotFoundError(f"Agent {self.agent} has no release {reference}. It has: {known}.")
        return aliases[str(reference)]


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
