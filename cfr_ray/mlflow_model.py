"""What `mlflow.pyfunc.load_model` loads. Stored releases name this module, so it stays here."""

import json
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
from sqlalchemy import make_url

from cfr_ray.agent import Agent
from cfr_ray.errors import NotFoundError
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import MANIFEST_TAG, versions


class _Model:
    def __init__(self, agent: Agent, release: int) -> None:
        self._agent, self._release = agent, release

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Take questions, or rows with `question` and `image`. Return the fields of `ask`."""
        if isinstance(model_input, pd.DataFrame):
            model_input = model_input.astype(object).where(model_input.notna(), None)
            model_input = model_input.to_dict("records")
        answers = []
        for row in model_input if isinstance(model_input, list) else [model_input]:
            row = {"question": row} if isinstance(row, str) else row
            text, images = row.get("question") or "", row.get("image") or row.get("images") or ()
            answers.append(self._agent.ask(text, images, release=self._release).model_dump())
        return pd.DataFrame(answers)


def _load_pyfunc(path: str) -> _Model:
    pointer, uri = json.loads(Path(path).read_bytes()), mlflow.get_registry_uri()
    embedded = uri.startswith("sqlite:") and Path(make_url(uri).database or "").resolve().parent
    home = Home(embedded) if embedded and (embedded / "locks").is_dir() else Home.of_server(uri)
    agent = Agent(pointer["agent"])
    agent._home = home
    for version in versions(agent._registry):
        if version.tags[MANIFEST_TAG] == pointer["manifest"]:
            return _Model(agent, int(version.version))
    raise NotFoundError(f"The registry at {uri} does not hold this release of {agent.name}.")
