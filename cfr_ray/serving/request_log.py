"""What an ingress puts into the log: answered requests, and feedback on them."""

import asyncio
import io
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from PIL import Image

from cfr_ray.config.settings import Settings
from cfr_ray.data.dicom import is_dicom
from cfr_ray.data.images import FORMATS, Picture
from cfr_ray.data.location import Location
from cfr_ray.data.pdf import is_pdf
from cfr_ray.data.sample import Sample, ToolCall
from cfr_ray.feedback.log import lines
from cfr_ray.feedback.log.folder import FEEDBACK, REQUESTS, LogFolder
from cfr_ray.feedback.log.reading import find_request
from cfr_ray.feedback.log.redaction import redactor
from cfr_ray.feedback.log.reply_id import ReplyId, new_id, read_id
from cfr_ray.feedback.log.users import folder_secret, user_hash
from cfr_ray.feedback.log.writer import Content, LogWriter
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.guards import KEY_VARIABLE, UPSTREAM_KEY_VARIABLE
from cfr_ray.serving.protocol import ApiError, Question, Update
from cfr_ray.teacher import endpoint

_FEEDBACK_SECONDS, _FLUSH_SECONDS = 10, 3
_REMEMBERED_REPLIES = 10_000
_SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}


@dataclass(frozen=True)
class Exchange:
    id: str
    path: str
    question: Question
    updates: Sequence[Update]
    """All that the caller was sent."""
    key: str | None
    """The caller's key, in order to keep it out of the log."""
    caller: Caller = Caller()
    arrived: float = field(default_factory=time.time)
    user_secret: str | None = None
    """The agent's secret for the hash of `user`, if the server has it."""
    takeover: lines.Takeover | None = None


class RequestLog:
    def __init__(self, agent: str, settings: Settings) -> None:
        options = settings.serve
        assert options.log is not None
        self.agent, self._models = agent, lines.models_digest(settings)
        self.writer = LogWriter(
            LogFolder(Location.of(options.log)), options.log_days, options.log_gb
        )
        self._askers: dict[str, Caller | None] = {}
        """Who got the latest replies, which may not have been written yet."""

    def new_id(
        self, prefix: str, question: Question, first: Update, caller: Caller | None = None
    ) -> str:
        identity = new_id(prefix, self.agent, first.cfr["release"], len(question.samples))
        self._askers[identity] = caller
        if len(self._askers) > _REMEMBERED_REPLIES:
            del self._askers[next(iter(self._askers))]
        return identity

    def keep(self, exchange: Exchange) -> None:
        size = sum(map(_size, exchange.question.samples))
        self.writer.add(REQUESTS, partial(self._content, exchange, time.time()), size)

    def keep_comparison(
        self, exchange: Exchange, own: lines.OwnAnswer, agreed: bool | None
    ) -> None:
        """Add our own answer and the verdict on it to a request that is logged already."""
        when = time.time()

        def content() -> Content:
            if self._is_erased(exchange, user := self._user(exchange)):
                return b"", {}
            comparison = lines.Comparison(
                format=lines.TEACHER_FORMAT,
                kind="comparison",
                agent=self.agent,
                time=when,
                id=exchange.id,
                user=user,
                own=_own(own, _redactor(exchange.key)),
                agreed=agreed,
            )
            return lines.dump_line(comparison), {}

        self.writer.add(REQUESTS, content, sum(map(_size, exchange.question.samples)))

    def reply_of(self, identity: str) -> ReplyId:
        """Raises ApiError unless the log has this reply, or soon will."""
        if (reply := read_id(identity, self.agent)) is None:
            raise _no_reply(identity)
        if reply.time + 1 < self.writer.oldest:
            message = "That reply has left the log, under serve.log_days or serve.log_gb."
            raise ApiError(404, "reply_expired", message, "id")
        return reply

    async def require_seen(self, caller: Caller, identity: str, index: int) -> None:
        """Raise what an unknown id does, unless the caller may see this reply."""
        if caller.domains is None or self._askers.get(identity) == caller:
            return
        asked = self.reply_of(identity).time
        await self.flushed()
        try:
            found = await asyncio.to_thread(
                find_request, self.writer.folder, identity, index, asked
            )
        except OSError:
            raise ApiError(503, "log_unavailable", "The log cannot be read. Try again.") from None
        if not (found and caller.sees(found)):
            raise _no_reply(identity)

    async def keep_feedback(self, feedback: lines.Feedback, key: str | None) -> None:
        """Unlike a request, it waits for the disk: whoever gave it must know if it is lost."""
        answer = feedback.answer and _redactor(key)(feedback.answer)
        line = lines.dump_line(feedback.model_copy(update={"answer": answer}))
        is_erased = partial(self.writer.erasures.covers_feedback, feedback.id)

        def content() -> Content:
            return b"" if is_erased() else line, {}

        written = asyncio.wrap_future(self.writer.add(FEEDBACK, content, len(line)))
        await asyncio.wait([written], timeout=_FEEDBACK_SECONDS)
        if not (written.done() and written.result()):
            message = "The feedback was not stored, since the log cannot be written. Send it again."
            raise ApiError(503, "log_unavailable", message)
        if is_erased():
            raise _no_reply(feedback.id)

    async def flushed(self) -> None:
        """Wait until what has been kept so far can be read, unless the disk is slow."""
        await asyncio.to_thread(self.writer.flush, _FLUSH_SECONDS)

    @cached_property
    def _folder_secret(self) -> str:
        return folder_secret(self.writer.folder)

    def _user(self, exchange: Exchange) -> str | None:
        user = exchange.question.user
        return user_hash(exchange.user_secret or self._folder_secret, user) if user else None

    def _is_erased(self, exchange: Exchange, user: str | None) -> bool:
        erasures = self.writer.erasures
        return user is not None and erasures.covers_request(exchange.id, user, exchange.arrived)

    def _content(self, exchange: Exchange, when: float) -> Content:
        question, clean, caller = exchange.question, _redactor(exchange.key), exchange.caller
        if self._is_erased(exchange, user := self._user(exchange)):
            return b"", {}
        takeover = exchange.takeover
        if takeover and takeover.own:
            takeover = takeover.model_copy(update={"own": _own(takeover.own, clean)})
        answers: dict[int, list[Update]] = {}
        for update in exchange.updates:
            answers.setdefault(update.index, []).append(update)
        text, images = b"", dict[str, bytes]()
        for index, sample in enumerate(question.samples):
            own = [answers[at] for at in sorted(answers) if at // question.n == index]
            if not own:  # The stream ended before this prompt's turn.
                continue
            names = [*map(_file_name, sample.images)]
            images |= {n: each.data or b"" for n, each in zip(names, sample.images, strict=True)}
            first, *others = (clean(_answer(updates)) for updates in own)
            last, routed = own[0][-1], ("release", "expert", "via", "scores", "familiarity")
            request = lines.LoggedRequest(
                format=lines.TEACHER_FORMAT if last.cfr["via"] == "teacher" else lines.FORMAT,
                kind="request",
                agent=self.agent,
                time=when,
                id=exchange.id,
                index=index,
                user=user,
                path=exchange.path,
                model=clean(question.expert) if takeover else question.expert,
                turns=_turns(sample, clean),
                images=tuple(names),
                tools=tuple(map(clean, sample.tools)),
                **{name: last.cfr[name] for name in routed},
                confidence=last.cfr["confidence"],
                answer=first,
                calls=_calls(last.calls, clean),
                finish_reason=last.finish_reason,
                other_answers=tuple(others),
                models=self._models,
                features=lines.packed(own[0][0].features),
                key=caller.name,
                key_domains=None if caller.domains is None else tuple(sorted(caller.domains)),
                takeover=takeover,
            )
            text += lines.dump_line(request)
        return text, images


def require_log(log: RequestLog | None) -> RequestLog:
    if log is None:
        raise ApiError(404, "no_log", "This server keeps no log. Start it with --log DIR.")
    return log


def _no_reply(identity: str) -> ApiError:
    message = f"No logged reply has the id {identity!r:.80}. Send a reply's own id."
    return ApiError(404, "reply_not_found", message, "id")


def _redactor(key: str | None) -> Callable[[str], str]:
    variables = (KEY_VARIABLE, UPSTREAM_KEY_VARIABLE, endpoint.KEY_VARIABLE)
    return redactor([key, *map(os.environ.get, variables)])


def _size(sample: Sample) -> int:
    texts = [*sample.tools, *(part or "" for turn in sample.turns for part in turn.parts)]
    texts += [call.arguments for turn in sample.turns for call in turn.calls]
    return sum(map(len, texts)) + sum(len(picture.data or b"") for picture in sample.images)


def _answer(updates: Sequence[Update]) -> str:
    return updates[-1].refusal or "".join(update.text for update in updates).strip()


def _turns(sample: Sample, clean: Callable[[str], str]) -> tuple[lines.Turn, ...]:
    return tuple(
        lines.Turn(
            role=turn.role,
            parts=tuple(part and clean(part) for part in turn.parts),
            calls=_calls(turn.calls, clean),
            call_id=clean(turn.call_id),
        )
        for turn in sample.turns
    )


def _own(own: lines.OwnAnswer, clean: Callable[[str], str]) -> lines.OwnAnswer:
    return own.model_copy(update={"answer": clean(own.answer), "calls": _calls(own.calls, clean)})


def _calls(
    calls: Iterable[ToolCall | lines.Call], clean: Callable[[str], str]
) -> tuple[lines.Call, ...]:
    return tuple(
        lines.Call(name=clean(call.name), arguments=clean(call.arguments), id=clean(call.id))
        for call in calls
    )


def _file_name(picture: Picture) -> str:
    """Its checksum, and a suffix by which a desktop opens it. A replica has checked the image."""
    data = picture.data or b""
    suffix = "pdf" if is_pdf(data) else "dcm" if is_dicom(data) else None
    if suffix is None:
        form = str(Image.open(io.BytesIO(data), formats=FORMATS).format)
        suffix = _SUFFIXES.get(form, form.lower())
    return f"{picture.digest.hex()}.{suffix}"
