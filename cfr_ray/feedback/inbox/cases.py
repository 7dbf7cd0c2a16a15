"""Each logged request with its feedback, as the newest release would route it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from cfr_ray.data.labels import key_of
from cfr_ray.feedback.log.lines import FORMAT, Feedback, LoggedRequest, Written
from cfr_ray.feedback.log.reading import Log
from cfr_ray.inference.expert_set import AUTO, BASE, ExpertSet
from cfr_ray.registry.manifest import Manifest
from cfr_ray.routing.conversation import with_earlier_turn
from cfr_ray.routing.familiarity import distances
from cfr_ray.routing.kind import VIEWS, in_view
from cfr_ray.routing.moments import stack
from cfr_ray.routing.router import Route, kind_of

SURE = 0.7
"""An answer is doubtful below this confidence or, if it has none, this chance of the right expert.
"""
_NEAR = 0.5
"""A cosine distance, so only for the views that have a `reach`."""
_ROWS_A_PASS = 2048
_Named = TypeVar("_Named", LoggedRequest, Feedback)


@dataclass(eq=False)
class Case:
    request: LoggedRequest
    route: Route
    """By the newest release."""
    is_recent: bool = True
    """False for one that was read only for its feedback, and so would bias a count."""
    feedback: Feedback | None = None
    """All of it, merged."""
    is_learned: bool = False
    """Whether the newest release has learned the answer that its feedback gives."""
    named_route: Route | None = None
    """For a request that named a domain, how the newest release takes it under that name."""
    view: str = "text"
    distance: float = np.nan
    """From the domain that it `is_for`, in `view`."""
    is_related: bool = False
    """Whether that domain takes it or, having a narrow limit, turns it away though it is near."""
    model_answer: str | None = None
    """The teacher's answer, for a case that is written as a model-labelled row."""

    @classmethod
    def of(cls, request: LoggedRequest, answer: str | None, *, by_model: bool = False) -> "Case":
        """Return a case to write as a row with this answer. It is not routed."""
        route = Route({}, {}, 0.0)
        if by_model:
            return cls(request, route, model_answer=answer)
        line = request.model_dump(include={"agent", "time", "id", "index"})
        said = Feedback(format=FORMAT, kind="feedback", answer=answer, **line)
        return cls(request, route, feedback=said)

    @property
    def key(self) -> tuple[str, int]:
        return self.request.id, self.request.index

    @cached_property
    def prompt(self) -> object:
        """Equal for requests that ask the same."""
        return self.request.turns, self.request.images, self.request.tools

    @property
    def said_at(self) -> float:
        return self.feedback.time if self.feedback else 0

    @property
    def named(self) -> str | None:
        """The domain that the request asked for, if it named one or belongs to a task."""
        if takeover := self.request.takeover:
            is_routed = self.request.model == AUTO and self.route.expert == takeover.task
            return None if is_routed else takeover.task
        return None if self.request.model in (AUTO, BASE) else self.request.model

    @property
    def is_for(self) -> str | None:
        """The domain that it named, or else the nearest one."""
        return self.named if self.named_route else self.route.nearest

    @property
    def served_by(self) -> str | None:
        """The domain that answered it, whose task the teacher did, or that it named in vain."""
        if self.by_teacher and self.request.takeover:
            return self.request.takeover.task
        return self.request.expert or self.named

    @property
    def domain(self) -> str | None:
        """Where it belongs, by its feedback or else by who served it."""
        given = self.feedback and self.feedback.expert
        return None if given == BASE else given or self.served_by

    @property
    def answer(self) -> str | None:
        """The right one, if its feedback gives it."""
        return self.feedback.answer if self.feedback else self.model_answer

    @property
    def by_teacher(self) -> bool:
        return self.request.via == "teacher"

    @property
    def was_turned_away(self) -> bool:
        return self.request.model == AUTO and self.request.expert is None and not self.by_teacher

    @property
    def _reply(self) -> tuple[str | None, str]:
        """The domain and the answer that the caller got."""
        return self.served_by if self.by_teacher else self.request.expert, self.request.answer

    @property
    def is_taken(self) -> bool:
        """Whether the domain that it `is_for` would now take it as one of its own."""
        return self.named_route.familiarity >= 0 if self.named_route else bool(self.route.expert)

    @property
    def is_correction(self) -> bool:
        return bool(self.domain and self.answer and (self.domain, self.answer) != self._reply)

    @property
    def is_confirmed(self) -> bool:
        """Whether its feedback says that the reply was right, or gives the same answer."""
        if self.answer:
            return (self.domain, self.answer) == self._reply
        return bool(self.feedback and self.feedback.good)

    @property
    def is_unfamiliar(self) -> bool:
        """Whether it named a domain that knows nothing like it, and so may be a new intent."""
        if self.by_teacher or not self.named_route or self.domain != self.named:
            return False
        return self.named_route.familiarity < 0 and not (self.is_learned or self.is_confirmed)

    @property
    def lacks_domain(self) -> bool:
        """Whether it may belong to a domain that is yet to be learned."""
        if self.domain or self.is_learned:
            return False
        if self.answer:
            return True
        if self.feedback and self.feedback.good:
            return False
        is_named = bool(self.feedback and self.feedback.expert)
        has_new_domain = self.route.expert not in (None, self.request.expert)
        return (self.was_turned_away or is_named) and not has_new_domain

    @property
    def doubt(self) -> str | None:
        """Why a person should look at its answer."""
        request, said = self.request, self.feedback
        if said and (self.answer or said.expert == BASE):
            return None
        if said and said.expert and said.expert != self._reply[0]:
            return "needs an answer"
        if said and said.good is not None:
            return None if said.good else "marked wrong"
        if self.by_teacher:  # Any confidence is that of an answer which was not sent.
            return None
        if request.expert is None:  # Such as for `min_confidence`.
            # An empty agent logs no scores, and its familiarity means nothing.
            is_refused = request.via == "fallback" and request.scores and request.familiarity >= 0
            return "refused, though familiar" if is_refused and self.route.expert else None
        if request.confidence is not None:
            return "low confidence" if request.confidence < SURE else None
        is_close = request.model == AUTO and _logged_route(request).certainty < SURE
        return "close call" if is_close else None


def cases_of(log: Log, manifest: Manifest, experts: ExpertSet) -> list[Case]:
    """Newest first."""
    merged = merged_feedback(_renamed(feedback, experts) for feedback in log.feedback)
    cases = [
        Case(request, _logged_route(request), is_recent, merged.get((request.id, request.index)))
        for is_recent, requests in ((True, log.requests), (False, log.older))
        for request in (_renamed(each, experts) for each in requests)
        # A request that only the teacher could read is logged without its turns.
        if request.turns and (is_recent or (request.id, request.index) in merged)
    ]
    needed = kind_of(experts.router.settings).required_view()
    routable = [c for c in cases if c.request.features and needed in (None, *c.request.features)]
    for at in range(0, len(routable), _ROWS_A_PASS):
        _route(routable[at : at + _ROWS_A_PASS], experts)
    learned = {key: each.time for each in _learned(log.written, manifest) for key in each.rows}
    for case in cases:
        is_taught = case.said_at < learned.get(case.key, 0)
        case.is_learned = bool(case.answer) and (is_taught or _head_knows(case, experts))
    return cases


def merged_feedback(lines: Iterable[Feedback]) -> dict[tuple[str, int], Feedback]:
    """Return all that stands of the feedback on each reply. The lines come oldest first."""
    merged: dict[tuple[str, int], Feedback] = {}
    for feedback in lines:
        key = feedback.id, feedback.index
        merged[key] = _merged(merged.get(key), feedback)
        if feedback.verdict == "withdrawn":
            del merged[key]
    return merged


def distinct(cases: Sequence[Case]) -> list[Case]:
    """One for each prompt, in the order given."""
    by_prompt: dict[object, list[Case]] = {}
    for case in cases:
        by_prompt.setdefault(case.prompt, []).append(case)
    return [*map(_foremost, by_prompt.values())]


def _foremost(same: Sequence[Case]) -> Case:
    """The latest answer until it is learned, then the latest feedback, then a routed request."""
    answered = max((c for c in same if c.answer), key=lambda case: case.said_at, default=None)
    if answered and not answered.is_learned:
        return answered
    others = (case for case in same if case is answered or not case.answer)
    return max(others, key=lambda case: (case.said_at, case.request.model == AUTO))


def _renamed(line: _Named, experts: ExpertSet) -> _Named:
    """With the name that its domain has since `cfr merge`."""
    names = {field: getattr(line, field, None) or "" for field in ("expert", "model")}
    merged = experts.merged_into
    changed: dict[str, object] = {f: merged[name] for f, name in names.items() if name in merged}
    takeover = line.takeover if isinstance(line, LoggedRequest) else None
    if takeover and (into := merged.get(takeover.task or "")):
        changed["takeover"] = takeover.model_copy(update={"task": into})
    return line.model_copy(update=changed) if changed else line


def _merged(earlier: Feedback | None, later: Feedback) -> Feedback:
    """Later fields replace earlier ones, and `good` takes back what was said before."""
    if earlier is None or later.good or later.replaces:
        return later
    kept = {name: getattr(later, name) or getattr(earlier, name) for name in ("answer", "expert")}
    return later.model_copy(update=kept)


def _logged_route(request: LoggedRequest) -> Route:
    shares = {request.expert: 1.0} if request.expert else {}
    return Route(shares, request.scores, request.familiarity)


def _route(cases: Sequence[Case], experts: ExpertSet) -> None:
    router, features = experts.router, stack([case.request.views() for case in cases])
    routes = experts.route(features)
    for name in {case.named for case in cases} & experts.experts.keys():
        own = [case for case in cases if case.named == name]
        named_routes = experts.route(stack([case.request.views() for case in own]), str(name))
        for case, route in zip(own, named_routes, strict=True):
            case.named_route = route
    features = with_earlier_turn(features, np.array([route.leans for route in routes]))
    far = {v: in_view(distances, v, router.arrays, features, len(router.names)) for v in VIEWS}
    for row, (case, route) in enumerate(zip(cases, routes, strict=True)):
        case.route = route
        if case.is_for:
            column = router.names.index(case.is_for)
            # As for familiarity, an image decides where both the row and the domain have one.
            case.view = "text" if np.isnan(far["image"][row, column]) else "image"
            case.distance = float(far[case.view][row, column])
            is_near = f"{case.view}.reach" in router.arrays and case.distance < _NEAR
            case.is_related = case.is_taken or is_near


def _learned(written: Sequence[Written], manifest: Manifest) -> Iterator[Written]:
    """Those whose file was learned after it was written, and before its name was used again."""
    trainings = [training for domain in manifest.domains for training in domain.trainings]
    for at, each in enumerate(written):
        since = {t.checksum for t in trainings if t.uri in each.files} - {*each.trainings}
        again = next((other for other in written[at + 1 :] if other.files == each.files), None)
        if since and (again is None or not since.isdisjoint(again.trainings)):
            yield each


def _head_knows(case: Case, experts: ExpertSet) -> bool:
    """Whether a later release's head gives the right answer. The log lacks its view of images."""
    route = case.named_route if case.named_route and case.domain == case.named else case.route
    request, expert = case.request, route.expert
    if request.release == experts.release or request.images or not request.features:
        return False
    if case.domain not in (None, expert) or not experts.readout_of(expert).head:
        return False
    answer = experts.predict(route, stack([request.views()])).answer
    return key_of(answer) == key_of(case.answer or "")
