"""The steps of `label`: read the rows, ask for the answers that are lacking, and write them."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from cfr_ray.config.settings import Settings
from cfr_ray.config.values import ANY_METHOD
from cfr_ray.data.location import Location
from cfr_ray.data.sample import MODEL_LABELLED, Sample
from cfr_ray.data.sources import DomainFiles
from cfr_ray.errors import TeacherError
from cfr_ray.extraction.leaves import object_in
from cfr_ray.runtime.executors import Executors
from cfr_ray.runtime.progress import Progress
from cfr_ray.teacher.batch import ask_each
from cfr_ray.teacher.endpoint import Endpoint
from cfr_ray.teacher.replies import Reply
from cfr_ray.workflows.label.output import Output
from cfr_ray.workflows.label.questions import Questions, nearest_to_barred, refuse_barred
from cfr_ray.workflows.label.result import Labelled
from cfr_ray.workflows.label.rows import request_of, row_of
from cfr_ray.workflows.teacher_access import TeacherAccess

Json = dict[str, Any]
_CAUSES_TOLD = 5


@dataclass(frozen=True)
class LabelRequest:
    name: str
    is_named: bool
    """Whether the caller said which domain the rows are of. If not, the router is asked."""
    files: DomainFiles
    out: Location
    system: str | None
    schema: Json | None

    @property
    def response_format(self) -> Json | None:
        if self.schema is None:
            return None
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.schema}}


def label(
    access: TeacherAccess, url: str, request: LabelRequest, executors: Executors, progress: Progress
) -> Labelled:
    """Raises TeacherError if no row has an answer in the end, so that nothing is written."""
    endpoint, output = access.endpoint(url), Output(request.out)
    refuse_barred(access, request.name)
    with output.opened():
        questions = Questions.read(request.files, _settings(access), progress)
        withheld: set[int] = set()
        if not request.is_named:
            every = DomainFiles(request.files.location, questions.sources)
            withheld = nearest_to_barred(access, every, executors, progress)
        run = _Run(endpoint, request, questions, output, progress)
        run.choose_rows(withheld)
        output.refuse_to_lose_rows(run.lines)
        problems = run.ask()
        return run.result(output.write(run.lines()), problems)


def _settings(access: TeacherAccess) -> Settings:
    stored = access.newest.manifest.defaults if access.newest else ANY_METHOD
    return access.requested.resolve(stored)[0]


@dataclass
class _Run:
    endpoint: Endpoint
    request: LabelRequest
    questions: Questions
    output: Output
    progress: Progress
    keys: dict[int, str] = field(default_factory=dict)
    """For each row that is the teacher's to answer, by position: the key of its request."""
    withheld: int = 0
    paid: Counter[str] = field(default_factory=Counter)

    def choose_rows(self, withheld: set[int]) -> None:
        """Answers that some rows have are kept. If all have one, the teacher's are wanted."""
        rows, request = self.questions.rows, self.request
        chosen = [position for position, sample in enumerate(rows) if not sample.answers]
        if not chosen:
            chosen = list(range(len(rows)))
            self.progress.warn(
                ["Every row has an answer already. Those are not sent, and not written to --out."]
            )
        elif answered := len(rows) - len(chosen):
            self.progress.note(f"{answered:,} rows have an answer already, and keep it")
        shared = json.dumps([self.endpoint.settings.model, request.system, request.schema])
        prefix = hashlib.sha256(shared.encode()).hexdigest()[:16]
        keys = {position: f"{prefix}-{rows.prompts[position]:x}" for position in chosen}
        unsent = {at for at in withheld & keys.keys() if keys[at] not in self.output.replies}
        self.keys = {at: "" if at in unsent else key for at, key in keys.items()}
        self.withheld = len(unsent)
        if unsent:
            self.progress.warn(
                [
                    f"{len(unsent):,} rows were not sent, since they are nearest to a domain in "
                    "teacher.barred. If they are of another domain, give it as NAME=DATA."
                ]
            )

    def ask(self) -> list[str]:
        """Ask once for each distinct row that has no answer yet, and return the problems."""
        lacking = self._lacking()
        places: dict[str, str] = {}
        if known := sum(key in self.output.replies for key in self.keys.values()):
            self.progress.note(f"{known:,} rows were answered by an earlier run")

        def requests() -> Iterator[tuple[str, Json]]:
            for key, sample in self._samples():
                if key in lacking and key not in places:
                    places[key] = sample.place
                    yield key, request_of(sample, self.request.system, self.request.response_format)

        if not lacking:
            return []
        with self.progress.stage("Labelling", len(lacking)) as advance:

            def take(key: str, completion: Json) -> None:
                advance(1)
                self._keep(key, Reply.of(completion))

            return _problems(ask_each(self.endpoint, requests(), take), places)

    def lines(self) -> Iterator[bytes]:
        """Yield a line for each row that has an answer, in input order."""
        for key, sample in self._samples():
            reply = self.output.replies.get(key or "")
            if key is not None and reply is None:
                continue
            row = row_of(sample, reply, self.output.path.parent)
            if split := self.questions.splits.get(sample.place):
                row["split"] = split
            if reply or sample.model_labelled:
                row[MODEL_LABELLED] = True
            yield json.dumps(row, ensure_ascii=False).encode() + b"\n"

    def result(self, written: int, problems: list[str]) -> Labelled:
        if not written:
            raise TeacherError("\n".join(["No row was labelled.", *problems]))
        answered = sum(key in self.output.replies for key in self.keys.values())
        return Labelled(
            out=str(self.output.path),
            model=str(self.endpoint.settings.model),
            rows=written,
            model_labelled=answered,
            asked=self.paid["requests"],
            prompt_tokens=self.paid["prompt"],
            completion_tokens=self.paid["completion"],
            left=len(self.keys) - answered - self.withheld,
            withheld=self.withheld,
            problems=problems,
            warnings=self.progress.warnings,
        )

    def _samples(self) -> Iterator[tuple[str | None, Sample]]:
        """The key is None for a row that keeps its own answer, and empty for one withheld."""
        return ((self.keys.get(at), sample) for at, sample in enumerate(self.questions.rows))

    def _lacking(self) -> set[str]:
        return {key for key in self.keys.values() if key and key not in self.output.replies}

    def _keep(self, key: str, reply: Reply) -> None:
        self.paid.update(requests=1, prompt=reply.prompt_tokens, completion=reply.completion_tokens)
        fault = reply.fault
        wants_object = (self.request.schema or {}).get("type") == "object" and not reply.calls
        if not fault and wants_object and object_in(reply.text) is None:
            fault = "the teacher's answer is not the JSON object that --schema asks for"
        if fault:
            raise TeacherError(f"{fault[0].upper()}{fault[1:]}.")
        self.output.keep(key, reply.turn)


def _problems(errors: Mapping[str, TeacherError], places: Mapping[str, str]) -> list[str]:
    """Tell each cause once, with the first row that it befell."""
    by_cause: dict[str, list[str]] = {}
    for key, error in errors.items():
        by_cause.setdefault(str(error), []).append(places[key])
    problems = [
        f"{first}{f' and {len(others):,} more' if others else ''}: {cause}"
        for cause, (first, *others) in by_cause.items()
    ]
    more = len(problems) - _CAUSES_TOLD
    return problems[:_CAUSES_TOLD] + [f"There were {more:,} other errors."] * (more > 0)
