"""From OpenAI's request for a fine-tuning job to a job in the queue."""

import re
import secrets
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, StringConstraints

from cfr_ray.config.settings import Settings
from cfr_ray.config.values import flatten
from cfr_ray.data.sources import check_name
from cfr_ray.errors import DataError, InputError, NotFoundError
from cfr_ray.registry.manifest import Manifest
from cfr_ray.registry.store import CHALLENGER
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.api.body import Fields, invalid, unsupported
from cfr_ray.serving.jobs.file_routes import file_of
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.jobs.records import Event, Job, JobRequest
from cfr_ray.serving.jobs.unpacking import place
from cfr_ray.serving.protocol import ApiError

_OWN_SETTING = re.compile(r"data\.|train\.|expert\.(kind|closed)$")
"""The settings that belong to one domain."""
_Metadata = Annotated[
    dict[
        Annotated[str, StringConstraints(max_length=64)],
        Annotated[str, StringConstraints(max_length=512)],
    ],
    Field(max_length=16),
]


class Hyperparameters(Fields):
    n_epochs: Literal["auto"] | Annotated[int, Field(ge=1, le=1000)] | None = "auto"
    batch_size: Literal["auto"] | PositiveInt | None = "auto"
    learning_rate_multiplier: Literal["auto"] | PositiveFloat | None = "auto"

    def settings(self, defaults: Settings) -> dict[str, Any]:
        given = {"train.epochs": self.n_epochs, "train.batch_size": self.batch_size}
        if isinstance(multiplier := self.learning_rate_multiplier, int | float):
            train = defaults.train
            rates = {"train.learning_rate": multiplier * train.learning_rate}
            if not defaults.spec.classifies:
                rates["train.projector_learning_rate"] = multiplier * train.projector_learning_rate
        else:
            rates = {}
        return {key: value for key, value in given.items() if isinstance(value, int)} | rates


class Supervised(Fields):
    hyperparameters: Hyperparameters | None = None


class Method(Fields):
    type: str = Field(max_length=100)
    supervised: Supervised | None = None


class JobBody(Fields):
    model: str = Field(min_length=1, max_length=500)
    training_file: str
    validation_file: str | None = None
    suffix: str | None = None
    seed: int | None = Field(default=None, ge=0, lt=2**31)
    hyperparameters: Hyperparameters | None = None
    method: Method | None = None
    integrations: list[Any] | None = None
    metadata: _Metadata | None = None
    # The rest are the flags of `learn`, which OpenAI does not have.
    settings: dict[str, Any] = {}
    replace: bool = False
    new_answers: bool = False
    skip_bad_rows: bool = False

    def submit(self, queue: JobQueue, caller: Caller) -> Job:
        """Queue the job, or raise ApiError with the field that is at fault."""
        manifest = queue.registry.release(CHALLENGER).manifest
        hyperparameters = self._hyperparameters()
        settings = self._own_settings() | hyperparameters.settings(manifest.defaults)
        settings |= {} if self.seed is None else {"train.seed": self.seed}
        domain, extends, events = self._domain(queue, caller, manifest)
        if self.new_answers and not extends:
            raise invalid("new_answers", "it goes only with a model that is a known domain")
        if self.integrations:
            message = "integrations: nothing is sent there. MLflow has the job's run."
            events.append(Event(message=message, level="warn"))
        details = self.model_dump(include={"model", "training_file", "validation_file"})
        details["hyperparameters"] = hyperparameters.model_dump(
            include=set(Hyperparameters.model_fields)
        )
        details["seed"] = settings.get("train.seed", manifest.defaults.train.seed)
        with queue.staging() as folder:
            request = JobRequest(
                domain=domain,
                data=self._stage("training_file", queue, caller, folder),
                test_data=self._stage("validation_file", queue, caller, folder)
                if self.validation_file
                else None,
                settings=settings,
                extend=extends,
                replace=self.replace,
                new_answers=self.new_answers,
                skip_bad_rows=self.skip_bad_rows,
                owner=caller.name,
                metadata=self.metadata,
                files=tuple(filter(None, (self.training_file, self.validation_file))),
                details={"openai": details},
            )
            return queue.submit(folder, request, events)

    def _hyperparameters(self) -> Hyperparameters:
        method = self.method or Method(type="supervised")
        if method.type != "supervised":
            message = f"method.type: {method.type} is not supported. Only supervised is."
            raise ApiError(400, "unsupported_value", message, "method.type")
        supervised = method.supervised or Supervised()
        if self.hyperparameters and supervised.hyperparameters:
            raise invalid("hyperparameters", "give them here or under method, not in both")
        chosen = supervised.hyperparameters or self.hyperparameters or Hyperparameters()
        parts = {"method": method, "method.supervised": supervised, "hyperparameters": chosen}
        for prefix, part in parts.items():
            for name in part.unread():
                raise unsupported(f"{prefix}.{name}", "would change the training")
        return chosen

    def _own_settings(self) -> dict[str, Any]:
        settings = dict(flatten(self.settings))
        for key in settings:
            if not _OWN_SETTING.match(key):
                allowed = "data.*, train.*, expert.kind and expert.closed"
                raise invalid("settings", f"a job cannot set {key!r:.80}, but only {allowed}")
        return settings

    def _domain(
        self, queue: JobQueue, caller: Caller, manifest: Manifest
    ) -> tuple[str, bool, list[Event]]:
        """Return the domain, whether the job extends it, and the events that say so."""
        names = {domain.name for domain in manifest.domains} | manifest.merged_into.keys()
        names |= {job.request.domain for job in queue.jobs() if not job.has_ended}
        known = set(filter(caller.reaches, names))
        if self.model in known:
            if self.suffix and self.suffix != self.model:
                cause = f"this job extends {self.model}, which keeps its name. Leave suffix out"
                raise invalid("suffix", cause)
            if self.replace:
                raise invalid("replace", f'send model="base" and suffix="{self.model}" with it')
            return self.model, True, [Event(message=f"The job extends {self.model}.")]
        domain = self._new_name(caller)
        if domain in known and not self.replace:
            message = (
                f'suffix: {domain} exists already. To add these rows to it, send model="{domain}". '
                'To learn it afresh from them, add extra_body={"replace": True}.'
            )
            raise ApiError(400, "domain_exists", message, "suffix")
        backbone = manifest.settings.backbone.model
        backbone = Path(backbone).name if Path(backbone).is_absolute() else backbone
        message = (
            f"The model {self.model} is no domain here, so {domain} is learned on this agent's "
            f"backbone, {backbone}."
        )
        return domain, False, [Event(message=message)]

    def _new_name(self, caller: Caller) -> str:
        name = self.suffix or f"ft-{secrets.token_hex(4)}"
        try:
            check_name(name, "domain")
        except InputError:
            raise invalid(
                "suffix",
                "it names the domain, so give a letter followed by up to 99 letters, digits, _ "
                "or -, and neither auto nor base",
            ) from None
        if not caller.reaches(name):
            own = ", ".join(sorted(caller.domains or ()))
            message = f"suffix: this key can teach only {own}. Give one of those."
            raise ApiError(403, "domain_not_allowed", message, "suffix")
        return name

    def _stage(self, field: str, queue: JobQueue, caller: Caller, folder: Path) -> str:
        """Put the file that a field names into the folder, and return its path there."""
        try:
            file = file_of(caller, queue, getattr(self, field))
            own = folder / field.removesuffix("_file")
            return str(place(queue.files.content(file.id), file.name, own).relative_to(folder))
        except (NotFoundError, DataError) as error:
            raise invalid(field, error) from None
