"""Requests to the teacher, through the openai library. Import it only where there is a teacher."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import openai

from cfr_ray.errors import TeacherError
from cfr_ray.teacher.budget import Budget
from cfr_ray.teacher.endpoint import KEY_VARIABLE, Endpoint, read_key

Json = dict[str, Any]
CHAT = "/chat/completions"
_CONNECT_SECONDS = 5
_LONGEST_MESSAGE = 500


class TeacherClient:
    """Sends bodies as they are, but for `model`. A call raises nothing but TeacherError.

    Each call takes one request from the budget, however often the library tries it.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.settings = endpoint.settings
        self.budget = Budget(endpoint.settings.daily_requests, endpoint.budget_file)
        self._key = read_key()
        self._openai = openai.AsyncOpenAI(
            base_url=endpoint.url,
            api_key="set with the other headers",
            max_retries=endpoint.settings.retries,
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
            http_client=openai.DefaultAsyncHttpxClient(
                follow_redirects=False, event_hooks={"request": [self._set_headers]}
            ),
        )

    async def complete(self, body: Json, path: str = CHAT) -> Json:
        """Return the teacher's whole reply. `teacher.seconds` covers all attempts."""
        self.budget.take()
        async with self._in_time():
            reply = await self._openai.post(path, body=self._with_model(body), cast_to=object)
        return self._checked(reply)

    async def stream(self, body: Json, path: str = CHAT) -> AsyncGenerator[Json, None]:
        """Yield the data of each event, without `[DONE]`. `teacher.seconds` covers each wait."""
        self.budget.take()
        async with self._in_time():
            events = await self._openai.post(
                path,
                body=self._with_model(body) | {"stream": True},
                cast_to=object,
                stream=True,
                stream_cls=openai.AsyncStream[object],
            )
        async with events:
            async with self._in_time():
                event = await anext(events, None)
            self._checked(event)  # A reply that is no stream has no first event.
            while event is not None:
                yield self._checked(event)
                async with self._in_time():
                    event = await anext(events, None)

    async def close(self) -> None:
        await self._openai.close()

    def _with_model(self, body: Json) -> Json:
        return body | {"model": self.settings.model}

    async def _set_headers(self, request: Any) -> None:
        """Replace the library's headers, which it also fills from `OPENAI_*` variables."""
        own = {
            "Host": request.url.netloc.decode(),
            "Content-Type": "application/json",
            "Content-Length": str(len(request.content)),
            "Accept": "application/json, text/event-stream",
            "User-Agent": "cfr-ray",
        }
        request.headers.clear()
        request.headers.update(
            own | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        )

    def _checked(self, reply: object) -> Json:
        if not isinstance(reply, dict):
            raise TeacherError(
                "The teacher's reply is not in OpenAI's form. Check the address of --teacher, "
                "which mostly ends in /v1."
            )
        if reply.get("error"):
            raise TeacherError(f"The teacher failed: {self._words_of(reply['error'])}")
        return reply

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        """Apply the time limit, and turn the library's errors into ours."""
        try:
            async with asyncio.timeout(self.settings.seconds):
                yield
        except TimeoutError:
            raise TeacherError(
                f"The teacher did not answer within {self.settings.seconds:g} s (teacher.seconds)."
            ) from None
        except openai.APIStatusError as error:
            raise self._refusal(error) from None
        except openai.APIConnectionError as error:
            cause = self._words_of(error.__cause__) or type(error.__cause__).__name__
            raise TeacherError(f"The connection to the teacher failed: {cause}") from None
        except openai.APIError as error:
            raise TeacherError(f"The teacher failed: {self._words_of(error.message)}") from None
        except (ValueError, RecursionError) as error:
            cause = self._words_of(error)
            raise TeacherError(f"The teacher's request or reply is not JSON: {cause}") from None

    def _refusal(self, error: openai.APIStatusError) -> TeacherError:
        status = error.status_code
        if status == 401:  # Providers quote a part of the key in this reply.
            fault = "refused the key in" if self._key else "needs a key in"
            return TeacherError(f"The teacher {fault} {KEY_VARIABLE} (HTTP 401).", status)
        if status < 400:
            advice = "Redirects are not followed, so give --teacher the final address."
            return TeacherError(f"The teacher replied with HTTP {status}. {advice}", status)
        words = self._words_of(error.body).rstrip(".")
        message = f"The teacher replied with HTTP {status}{': ' * bool(words)}{words}."
        if status == 404:
            message += " Check teacher.model, and the address, which mostly ends in /v1."
        if not isinstance(error.body, dict) or (self._key and self._key in json.dumps(error.body)):
            return TeacherError(message, status)
        return TeacherError(message, status, error.body)

    def _words_of(self, error: object) -> str:
        """Return what an error says, on one short line and without the key."""
        text = str((error.get("message", error) if isinstance(error, dict) else error) or "")
        text = text.replace(self._key, "[key]") if self._key else text
        return " ".join(text.split())[:_LONGEST_MESSAGE]
