"""A server's copy of the agent's keys, read again from MLflow as requests arrive."""

import asyncio
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor

from cfr_ray.registry import keys
from cfr_ray.registry.home import Home

logger = logging.getLogger("ray.serve")
_PATIENCE_SECONDS = 3
"""How long requests wait for one read, before they go by the keys that were last read."""
_UNREADABLE = "cannot read the keys from MLflow"


class StoredKeys:
    def __init__(self, home: Home, agent: str) -> None:
        from cfr_ray.registry.store import Registry  # An export is served without MLflow.

        self._registry = Registry(home, agent)
        self._ring: keys.KeyRing | None = None
        self._read_at = self._tried_at = -math.inf
        self._thread = ThreadPoolExecutor(1, "keys")
        self._reading: asyncio.Future[None] | None = None
        self.user_secret: str | None = None
        """None until MLflow has been read."""
        self.problems: list[str] = []
        """They are public, so they hold no address or name."""
        self._read(time.monotonic())

    async def current(self) -> keys.KeyRing | None:
        """Return the keys. In an outage they are the last that were read, or None if none were."""
        now = time.monotonic()
        is_idle = self._reading is None or self._reading.done()
        # Reading ahead of need keeps a busy server's requests from waiting.
        if is_idle and now - self._tried_at >= keys.FRESH_SECONDS / 2:
            self._tried_at = now
            self._reading = asyncio.get_running_loop().run_in_executor(
                self._thread, self._read, now
            )
        is_stale = now - self._read_at >= keys.FRESH_SECONDS
        if self._reading and is_stale and not (self.problems and self._ring):
            patience = max(0, self._tried_at + _PATIENCE_SECONDS - now)
            await asyncio.wait([self._reading], timeout=patience)
        return self._ring

    def _read(self, began: float) -> None:
        try:
            self._ring = keys.read_keys(self._registry)
            self.user_secret = keys.user_secret(self._registry)
        except Exception as error:
            if not self.problems:
                logger.warning("The keys cannot be read from MLflow: %s", error)
            self.problems = [_UNREADABLE]
        else:
            self._read_at, self.problems = began, []
