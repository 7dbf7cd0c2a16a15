"""What a tracking server's login lets the user do."""

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from cfr_ray.errors import StorageError
from cfr_ray.registry.embedded import EXPERIMENT_PREFIX

_UNUSED_ALIAS = "cfr-permission-check"


def is_denied(error: BaseException) -> bool:
    return isinstance(error, MlflowException) and error.error_code == "PERMISSION_DENIED"


def denied(agent: str, error: BaseException) -> StorageError:
    """Return the error for a call that the server refused."""
    return StorageError(
        f"MLflow denied access to agent {agent}. Reading needs READ on {_parts(agent)}, changing "
        "needs EDIT, and `rollback`, `gc` and `--purge` need MANAGE. Ask the agent's owner or "
        "MLflow's admin. A model that was deleted is denied too, and then needs another --agent. "
        f"({error})"
    )


def was_used(client: MlflowClient, agent: str) -> bool:
    """Return whether an agent ever made a release or a comparison, without reading its model.

    A strict login denies a missing model as it does a forbidden one. It does tell a missing
    experiment from a forbidden one, for which this raises.
    """
    experiment = client.get_experiment_by_name(EXPERIMENT_PREFIX + agent)
    if experiment is None:
        return False
    ours = "tags.`cfr.run` LIKE '%'"
    return bool(client.search_runs([experiment.experiment_id], ours, max_results=1))


def check_manage(client: MlflowClient, agent: str, live_run: str) -> None:
    """Raise StorageError unless the user may delete from the agent's model and experiment.

    Both calls need MANAGE and change nothing, so they also suit a server with no login.
    """
    try:
        client.delete_registered_model_alias(agent, _UNUSED_ALIAS)
        client.restore_run(live_run)
    except MlflowException as error:
        if not is_denied(error):
            raise
        raise StorageError(
            f"This needs MLflow's MANAGE permission on {_parts(agent)}, so nothing was changed. "
            "Ask the agent's owner or MLflow's admin to grant it, or to run this command."
        ) from error


def _parts(agent: str) -> str:
    return f"the registered model {agent} and the experiment {EXPERIMENT_PREFIX}{agent}"
