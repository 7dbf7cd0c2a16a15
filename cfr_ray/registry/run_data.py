"""The data behind a run, as MLflow datasets. They describe the rows, and hold none of them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from mlflow.entities import Dataset, DatasetInput, InputTag

from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows


@dataclass(frozen=True)
class RunData:
    """One split of a domain's data."""

    domain: str
    split: str
    """`train` or `test`."""
    uri: str
    checksum: str
    rows: int
    has_images: bool
    model_labelled: int = 0

    @classmethod
    def of(cls, domain: str, split: str, location: Location, rows: Rows) -> "RunData":
        # A URI's options may hold a secret.
        uri = f"{location.scheme}://{location.path}" if location.scheme else location.path
        counts = len(rows), bool(rows.has_images), rows.model_labelled
        return cls(domain, split, uri, rows.checksum, *counts)

    @property
    def name(self) -> str:
        return f"{self.domain}.{self.split}"


def data_tags(data: Sequence[RunData]) -> dict[str, str]:
    """Return the run's tags that say where each split was read."""
    tags: dict[str, str] = {}
    for each in data:
        key = f"data.{each.name}"
        tags[key] = f"{tags[key]}, {each.uri}" if key in tags else each.uri
    return tags


def dataset_inputs(data: Sequence[RunData], *, named: bool) -> list[DatasetInput]:
    """Return the datasets. Unless `named`, they hold neither a domain's name nor a path."""
    return [_dataset_input(each, named) for each in data]


def _dataset_input(data: RunData, named: bool) -> DatasetInput:
    scheme, separator, _ = data.uri.partition("://")
    if named and scheme != "python":
        source_type, source = scheme if separator else "local", json.dumps({"uri": data.uri})
    else:
        source_type, source = "code", json.dumps({"tags": {}})  # As MLflow's own unknown source.
    marked = {"model_labelled_rows": data.model_labelled} if data.model_labelled else {}
    dataset = Dataset(
        name=data.name if named else data.split,
        digest=data.checksum[:16],
        source_type=source_type,
        source=source,
        profile=json.dumps({"num_rows": data.rows} | marked),
    )
    context = "training" if data.split == "train" else "evaluation"
    return DatasetInput(dataset, [InputTag("mlflow.data.context", context)])
