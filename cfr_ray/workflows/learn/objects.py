"""What `learn` does for a domain whose answers are JSON objects."""

import json
from dataclasses import dataclass, replace

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.config.values import with_values
from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.extraction.leaves import object_in
from cfr_ray.extraction.schema import Schema, in_schemas_order, merged, schema_of

_OBJECTS = 0.9
"""The share of the answers that makes it such a domain."""


@dataclass(frozen=True)
class ObjectAnswers:
    schema: Schema | None = None
    """None if too few of the answers are objects."""
    others: tuple[str, ...] = ()
    """The places of the rows whose answers are not."""

    @classmethod
    def of(cls, rows: Rows) -> "ObjectAnswers":
        schema, others, most = None, [], (1 - _OBJECTS) * (~rows.out_of_scope).sum()
        for sample in (each for each in rows if each.answers[0] != OUT_OF_SCOPE):
            if (answer := object_in(sample.answers[0])) is not None:
                own = schema_of(answer, sample.text)
                schema = merged(schema, own) if schema else own
                continue
            others.append(sample.place)
            if len(others) > most + 1e-9:
                return cls(None, tuple(others))
        return cls(schema, tuple(others))

    def extending(self, earlier: str | None) -> Schema | None:
        """The schema of a domain that had this one. Rows that are all out of scope leave it."""
        if earlier is None or (self.schema is None and self.others):
            return None
        return merged(json.loads(earlier), self.schema) if self.schema else json.loads(earlier)


def with_fields_scorer(
    settings: Settings, objects: ObjectAnswers, requested: RequestedSettings, name: str
) -> Settings:
    """Objects are scored by their fields, unless a scorer was chosen."""
    is_chosen = "scorer" in requested.scoring(name) or f"{name}.data.scorer" in settings.domains
    if objects.schema is None or is_chosen or settings.data.scorer != "exact":
        return settings
    return with_values(settings, {"data.scorer": "fields"})


def with_keys_in_order(schema: str, sample: Sample) -> Sample:
    """A LoRA must learn the order in which it will have to write the keys."""
    first, *others = sample.answers
    if object_in(first) is None:
        return sample
    return replace(sample, answers=(in_schemas_order(first, json.loads(schema)), *others))
