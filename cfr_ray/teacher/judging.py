"""The judge of one command: it asks the teacher for each verdict once, and keeps it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cfr_ray.config.settings import TeacherSettings
from cfr_ray.errors import NoJudgeError, TeacherError
from cfr_ray.evaluation.verdicts import Judge, Pair, Ruling, Verdicts
from cfr_ray.teacher.batch import ask_each
from cfr_ray.teacher.endpoint import Endpoint, barred
from cfr_ray.teacher.journal import Journal
from cfr_ray.teacher.judge import judge_request, verdict_in


@dataclass
class TeacherJudge(Judge):
    endpoint: Endpoint | None
    """None for a command with no teacher, which can use only the verdicts that are kept."""
    settings: TeacherSettings
    merged_into: Mapping[str, str]
    journal: Journal
    stage: Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
    """Shows the progress."""
    warn: Callable[[Sequence[str]], None]
    was_used: bool = field(default=False, init=False)

    def decide(self, pairs: Sequence[Pair]) -> list[bool]:
        self.was_used = True
        unjudged = [pair for pair in pairs if not self._recall(pair)]
        for domain in {name for pair in unjudged for name in pair.domains}:
            self._refuse_barred(domain)
        withheld = [pair for pair in unjudged if pair.expert and self._is_barred(pair.expert)]
        self.warn(
            [
                f"{pair.domains[0]}: its rows that went to {pair.expert} count as wrong, since "
                "teacher.barred keeps that domain's answers from the judge."
                for pair in withheld
            ]
        )
        left_out = {*map(id, withheld)}
        if self.endpoint and (lacking := [p for p in unjudged if id(p) not in left_out]):
            self._ask(self.endpoint, lacking)
        verdicts = iter(super().decide([pair for pair in pairs if id(pair) not in left_out]))
        return [id(pair) not in left_out and next(verdicts) for pair in pairs]

    def require(self, domain: str) -> None:
        self._refuse_barred(domain)
        if self.endpoint is None:
            super().require(domain)

    @cached_property
    def _kept(self) -> Verdicts:
        return {key: Ruling(is_right, model) for key, is_right, model in self.journal.read()}

    def _recall(self, pair: Pair) -> bool:
        """Give the pair a kept verdict, if there is one. With a teacher, it must be its model's."""
        for ruling in filter(None, (pair.verdicts.get(pair.key), self._kept.get(pair.key))):
            if self.endpoint is None or ruling.model == self.settings.model:
                pair.verdicts[pair.key] = ruling
                return True
        return False

    def _ask(self, endpoint: Endpoint, pairs: Sequence[Pair]) -> None:
        domain, distinct = pairs[0].domains[0], {pair.key: pair for pair in pairs}
        requests = ((key, judge_request(p.answer, p.reference)) for key, p in distinct.items())
        with self.stage(f"{domain}: judging", len(distinct)) as advance:

            def keep(key: str, completion: dict[str, Any]) -> None:
                self._kept[key] = Ruling(verdict_in(completion), str(self.settings.model))
                self.journal.add([key, *self._kept[key]])
                advance(1)

            errors = ask_each(endpoint, requests, keep)
            if lacking := [pair for pair in pairs if not self._recall(pair)]:
                key, error = next(iter(errors.items()))
                raise TeacherError(
                    f"{domain} is not scored, since there is no verdict on {len(lacking):,} of its "
                    f"answers, such as {distinct[key].answer[:80]!r}. {str(error).rstrip('.')}. "
                    "All other verdicts are kept, so running this again asks only for these."
                )

    def _is_barred(self, domain: str) -> bool:
        return barred(self.settings, domain, self.merged_into)

    def _refuse_barred(self, domain: str) -> None:
        if self._is_barred(domain):
            raise NoJudgeError(
                f"teacher.barred keeps {domain} from the teacher, so the judge cannot score it. "
                f"Learn or evaluate it with --set domains.{domain}.data.scorer=exact."
            )
