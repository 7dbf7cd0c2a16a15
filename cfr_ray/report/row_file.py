"""`evaluate --rows`: a line for each test row, as JSON Lines or CSV."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.errors import InputError
from cfr_ray.evaluation.record import Outcome, RowName, marks
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.scoring import scored_tests
from cfr_ray.report.sheets import write_csv
from cfr_ray.report.stored_rows import read_again

_ASKED, _GIVEN = ("id", "domain", "question", "reference"), ("answer", "expert", "confidence")
_COLUMNS = *_ASKED, *_GIVEN, "score", "file", "images", "finish_reason"


@dataclass
class RowFile:
    """It is touched only once every row is there."""

    out: Location
    lines: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.out.suffix not in (".jsonl", ".csv"):
            raise InputError(f"--rows {self.out}: give a .jsonl or a .csv file.")

    def refuse_to_replace(self, uris: Iterable[str]) -> None:
        if str(self.out) in uris:
            raise InputError(f"--rows {self.out}: give a file of its own, and not one with data.")

    def add(
        self,
        domain: str,
        names: Sequence[RowName],
        outcomes: Sequence[Outcome],
        scorer: Scorer,
        rows: Rows | None,
    ) -> None:
        questions = [sample.question for sample in rows] if rows else [None] * len(names)
        scores = marks(outcomes, scorer)
        for name, outcome, question, score in zip(names, outcomes, questions, scores, strict=True):
            asked = name.id, domain, question, one_or_all(outcome.references)
            given = outcome.answer, outcome.expert, outcome.confidence, score
            values = *asked, *given, name.place, list(name.images), outcome.finish_reason
            self.lines.append(dict(zip(_COLUMNS, values, strict=True)))
            if outcome.fields and self.out.suffix == ".jsonl":
                self.lines[-1]["fields"] = {p: {"confidence": c} for p, c in outcome.fields.items()}

    def add_stored(self, release: Release, requested: RequestedSettings) -> Iterator[str]:
        """Yield a warning for each test set whose questions are left out."""
        for test in scored_tests(release, requested):
            rows = read_again(release, test.stored)
            self.add(test.domain, test.record.names, test.outcomes, test.scorer, rows)
            if rows is None:
                where = test.stored.source
                yield f"{test.domain}: the questions are left out: {where} has gone or changed."

    def write(self) -> None:
        if self.out.suffix == ".csv":
            rows = (line | {"images": "\n".join(line["images"])} for line in self.lines)
            write_csv(file := io.BytesIO(), _COLUMNS, rows)
            data = file.getvalue()
        else:
            data = "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in self.lines).encode()
        try:
            self.out.write(data)
        except OSError as error:
            raise InputError(f"--rows {self.out}: cannot be written ({error}).") from None


def one_or_all(references: Sequence[str]) -> str | list[str]:
    """As a data file gives them."""
    return references[0] if len(references) == 1 else list(references)
