"""Reading bodies, within limits on their size, their time and their number."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import Request
from ray.exceptions import TaskCancelledError
from starlette.requests import ClientDisconnect

from cfr_ray.serving.protocol import ApiError

MAX_BODY_BYTES = 32 * 2**20
MAX_UPLOADS = 1024
_MAX_HELD_BYTES = 32 * MAX_BODY_BYTES
_PAUSES_IN_A_BODY = 12


class Uploads:
    """They do not count toward `serve.max_requests`, so stalled ones keep nobody waiting."""

    def __init__(self, pause_seconds: float) -> None:
        self._pause_seconds = pause_seconds
        self._open = self._held = 0

    async def read(self, request: Request) -> bytes:
        """Return a whole body, of at most `MAX_BODY_BYTES`."""
        too_large = ApiError(413, "body_too_large", f"The body is over {MAX_BODY_BYTES >> 20} MiB.")
        body = bytearray()

        async def take(chunk: bytes) -> None:
            body.extend(chunk)
            self._held += len(chunk)

        try:
            await self.stream(request, take, MAX_BODY_BYTES, too_large)
            return bytes(body)
        finally:
            self._held -= len(body)

    async def stream(
        self,
        request: Request,
        take: Callable[[bytes], Awaitable[None]],
        limit: int,
        too_large: ApiError,
    ) -> None:
        """Give each piece of a body to `take`. The time that it may take grows with its limit."""
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        size, now = 0, asyncio.get_running_loop().time
        end = now() + _PAUSES_IN_A_BODY * self._pause_seconds * max(1, limit / MAX_BODY_BYTES)
        self._open += 1
        try:
            self._check_room()
            async with asyncio.timeout(self._pause_seconds) as deadline:
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > limit:
                        raise too_large
                    await take(chunk)
                    self._check_room()
                    deadline.reschedule(min(end, now() + self._pause_seconds))
        except TimeoutError:
            raise ApiError(408, "body_timeout", "The body did not arrive in time.") from None
        except (ClientDisconnect, TaskCancelledError):  # Serve's proxy may cancel the transfer.
            raise ApiError(400, "body_cut_short", "The connection closed mid-body.") from None
        finally:
            self._open -= 1

    def _check_room(self) -> None:
        if self._open > MAX_UPLOADS or self._held > _MAX_HELD_BYTES:
            raise ApiError(429, "too_many_uploads", "Too many uploads are open. Try again shortly.")
