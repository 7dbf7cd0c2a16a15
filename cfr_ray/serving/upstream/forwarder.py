"""Generating on a vLLM server, under the name of the expert that the router chose."""

import asyncio
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from http import HTTPStatus

import aiohttp

from cfr_ray.config.settings import Settings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.errors import CfrError, InputError
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Generation
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.serving.guards import UPSTREAM_KEY_VARIABLE
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.upstream.adapter_folder import adapter_name
from cfr_ray.serving.upstream.connection import adapters_for, check_release
from cfr_ray.serving.upstream.reply_stream import ReplyStream
from cfr_ray.serving.upstream.request_body import Json, body_of, has_confidence, is_masked
from cfr_ray.serving.upstream.scoring import Scoring
from cfr_ray.serving.upstream.vllm_api import DOWN

logger = logging.getLogger("ray.serve")
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=600)
_LONGEST_LINE = 2**20
_FULL_QUEUE = ("currently busy", "backlog limit")
"""vLLM answers both a full queue and a fault with 503. Only these words tell them apart."""


class Forwarder:
    """One thread calls `adopt` and `poll`."""

    def __init__(self, home: Home, agent: str, settings: Settings) -> None:
        self.adapters = adapters_for(home, agent, settings)
        self._prompter = Prompter(settings.backbone)
        self._names: dict[int, list[str]] = {}
        """The adapters of each release that is served, or that a request still has."""
        self._requests = Counter[int]()
        if bits := settings.backbone.quantize:
            logger.warning(
                "The experts were learned with backbone.quantize=%s, which vLLM does not have. "
                "Its answers may differ from those that were scored.",
                bits,
            )

    def adopt(self, release: Release, expert_set: ExpertSet) -> ExpertSet:
        """Load a release's adapters, before it is served. Only the first may come before vLLM."""
        check_release(release)
        experts = [w for n, w in expert_set.experts.items() if not expert_set.readout_of(n).head]
        load = self.adapters.load if self._names else self.adapters.load_later
        self._names[expert_set.release] = [*map(load, experts)]
        return replace(expert_set, spare_loras=())

    def poll(self, served: Collection[int]) -> None:
        """Unload what only earlier releases used, once their last requests have ended."""
        self._names = {
            n: each for n, each in self._names.items() if n in served or self._requests[n]
        }
        self.adapters.poll({name for names in self._names.values() for name in names})

    @contextmanager
    def using(self, release: int) -> Iterator[None]:
        self._requests[release] += 1
        try:
            yield
        finally:
            self._requests[release] -= 1

    def prepare(self, request: Request) -> None:
        """Any thread may call it."""
        sample, mix = request.row, request.mix
        assert isinstance(sample, Sample)
        row = Encoded({}, length=len(self._prompter.prompt_ids(sample)), raw=sample.raw)
        made = request.generation = Generation(row, mix, request.final_sampling)
        if len(mix) > 1:
            made.warnings.append("vLLM cannot blend experts, so the first answered alone.")
        made.state = body_of(request, made, self._prompter)

    async def finish(self, request: Request, moved: Callable[[], None]) -> None:
        """Cancelling this closes the connection, which makes vLLM drop the request."""
        made = request.generation
        assert made is not None and isinstance(request.row, Sample)
        reply = ReplyStream(made, self._prompter, request.row.text)
        try:
            async with await self._post(made, made.state) as response:
                async for line in response.content:
                    if line.startswith(b"data: {") and reply.take(_chunk(line)):
                        moved()
            if reply.reason == "stop" and is_masked(made) and has_confidence(request, made):
                reply.rescore(await self._score(made, reply.text))
        except (aiohttp.ClientError, TimeoutError):
            raise _unavailable(DOWN) from None
        if reply.reason not in ("stop", "length", "tool_calls"):
            raise _unavailable("The upstream server ended the answer early.")
        reply.finish()
        moved()

    async def close(self) -> None:
        await self._session.close()
        await asyncio.to_thread(self.adapters.close)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        key = os.environ.get(UPSTREAM_KEY_VARIABLE, "").strip()
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            read_bufsize=_LONGEST_LINE,
        )

    async def _score(self, made: Generation, answer: str) -> list[tuple[int, float]]:
        """Return what `Scoring.read` does. It is empty if vLLM refuses the request."""
        try:
            scoring = Scoring(made, answer, self._prompter)
            async with await self._post(made, scoring.body()) as response:
                return scoring.read(await response.json())
        except InputError as error:
            logger.warning("An answer could not be scored. %s", error)
            return []

    async def _post(self, made: Generation, body: Json) -> aiohttp.ClientResponse:
        url = f"{self.adapters.url}/v1/{'completions' if made.row.raw else 'chat/completions'}"
        name = adapter_name(made.mix[0][0].checksum) if made.mix else None

        async def post() -> aiohttp.ClientResponse:
            named = body | {"model": name or self.adapters.base_model}
            return await self._session.post(url, json=named, allow_redirects=False)

        if (response := await post()).status == HTTPStatus.NOT_FOUND:  # It has restarted.
            response.close()
            try:
                await asyncio.to_thread(self.adapters.reload, name)
            except CfrError as error:
                raise _unavailable(
                    getattr(error, "public", "An expert cannot be loaded.")
                ) from None
            response = await post()
        if response.status != HTTPStatus.OK:
            async with response:
                raise _refusal(response.status, await response.content.read(_LONGEST_LINE))
        return response


def _chunk(line: bytes) -> Json:
    chunk: Json = json.loads(line.removeprefix(b"data: "))
    if "error" in chunk:
        raise _refusal(chunk["error"].get("code"), line.removeprefix(b"data: "))
    return chunk


def _refusal(status: int, content: bytes) -> Exception:
    """The caller sees only what vLLM says about the request itself."""
    message = content.decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError):
        message = str(json.loads(content)["error"]["message"])
    if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
        return InputError(f"The upstream server refused the request: {message[:500]}")
    is_unavailable = status == HTTPStatus.SERVICE_UNAVAILABLE
    is_full = is_unavailable and any(words in message for words in _FULL_QUEUE)
    if is_full or status == HTTPStatus.TOO_MANY_REQUESTS:
        return ApiError(429, "queue_full", "The upstream server is busy. Try again shortly.")
    logger.warning("The upstream server gave status %s: %.300r", status, message)
    if is_unavailable:
        return _unavailable("The upstream server cannot answer now. The log has the cause.")
    return ApiError(502, "upstream_failed", "The upstream server failed. The log has the cause.")


def _unavailable(message: str) -> ApiError:
    return ApiError(503, "upstream_unavailable", message)
