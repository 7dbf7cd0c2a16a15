"""How much of an answer counts as right, from 0 to 1."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.call_text import calls_in
from cfr_ray.data.labels import labels_in
from cfr_ray.data.sample import Sample
from cfr_ray.evaluation.calls import makes_calls
from cfr_ray.evaluation.fields import FieldMatch
from cfr_ray.extraction.leaves import object_in

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:e[+-]?\d+)?")
_CHOICE = re.compile(r"(?:(?:the )?(?:answer|option)(?: is)?:? )?[(\[]?([a-z])(?:$|[).:\]](?: |$))")
_DCL_EXACT_SOURCES = {"AI2D", "TQA", "VQA", "SciVerse"}


def normalise(text: str) -> str:
    """Ignore letter case, runs of spaces and a closing full stop."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")


def exact_match(answer: str, references: Sequence[str]) -> bool:
    return normalise(answer) in map(normalise, references)


def chosen_letter(text: str) -> str | None:
    """The b of "B", "(b) lung" or "The answer is B.", but not the a of "a lung"."""
    match = _CHOICE.match(normalise(text))
    return match[1] if match else None


def row_kind(sample: Sample) -> str:
    """All that `dcl-sci` needs of a row's question and image path, which no record keeps."""
    sources = {re.split(r"[/\\]", image.name)[-1].partition("_")[0] for image in sample.images}
    if sources & _DCL_EXACT_SOURCES:
        return "exact"
    return "list" if "Which states" in sample.question else ""


def best_match(answer: str, references: Sequence[str]) -> FieldMatch | None:
    """Against the accepted object that the answer is nearest to. None if none is an object."""
    objects = (each for each in map(object_in, references) if each is not None)
    matches = (FieldMatch.of(answer, each, normalise) for each in objects)
    return max(matches, key=lambda match: match.f1, default=None)


@dataclass(frozen=True)
class Scorer:
    """`data.scorer` and `data.tolerance`."""

    name: str = "exact"
    tolerance: float = 0.0
    domains: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Whose rows it scores. The judge needs this, to keep a barred domain from the teacher."""

    @classmethod
    def of(cls, data: DataSettings, *domains: str) -> "Scorer":
        return cls(data.scorer, data.tolerance, domains)

    @property
    def asks_judge(self) -> bool:
        """If so, a call gives only the exact match, and `record.marks` adds the verdicts."""
        return self.name == "judge"

    @property
    def is_loose(self) -> bool:
        return self.name.startswith("dcl-")

    def __call__(self, answer: str, references: Sequence[str], kind: str = "") -> float:
        """The best score against any accepted answer."""
        return max((self._score(answer, each, kind) for each in references), default=0.0)

    def _score(self, answer: str, reference: str, kind: str) -> float:
        if calls := calls_in(reference):
            return float(makes_calls(answer, calls))
        if self.name == "fields" and (wanted_fields := object_in(reference)) is not None:
            return FieldMatch.of(answer, wanted_fields, normalise).f1
        if self.name == "f1":
            given, wanted = ({*map(normalise, labels_in(each))} for each in (answer, reference))
            return 2 * len(given & wanted) / (len(given) + len(wanted))
        if self.is_loose:
            refuses = "Unanswerable" in answer
            return 0.0 if refuses else self._dcl(answer.lower().strip(), reference.lower(), kind)
        return float(self._matches(answer, reference))

    def _matches(self, answer: str, reference: str) -> bool:
        if self.name == "any":
            return exact_match(answer, [*filter(str.strip, re.split("[|;]", reference))])
        if self.name == "choice" and (letter := chosen_letter(reference)):
            return chosen_letter(answer) == letter
        if self.name == "numeric" and len(wanted := _numbers(reference)) == 1:
            found = _numbers(answer)
            allowed = self.tolerance * abs(wanted[0]) * (1 + 1e-9)
            return len(found) == 1 and abs(found[0] - wanted[0]) <= allowed
        return exact_match(answer, [reference])

    def _dcl(self, answer: str, reference: str, kind: str) -> float:
        if self.name in ("dcl-rs", "dcl-ad"):
            return float(_holds(answer, reference))
        if self.name == "dcl-fin":
            return float(re.sub("[ .]", "", answer) == re.sub("[ .]", "", reference))
        if self.name == "dcl-sci" and kind == "exact":
            return float(answer == reference)
        if self.name == "dcl-sci" and kind == "list":
            wanted, given = reference.split(","), answer.split(",")
            return sum(item in given for item in wanted) / len(wanted)
        return float(reference in answer)


def _holds(answer: str, reference: str) -> bool:
    """In an answer of several words, a reference of one word must start or end a word."""
    if " " in reference:
        return reference in answer
    word = reference.replace(".", "")
    forms = [f" {word}", f"{word} ", f"{word}.", f"{word},"] if " " in answer else [word]
    return any(form in answer for form in forms)


def _numbers(text: str) -> list[float]:
    found = _NUMBER.findall(text.lower().replace("−", "-"))
    return [*filter(math.isfinite, (float(number.replace(",", "")) for number in found))]
