"""The one check that every route makes of its caller."""

import hashlib
import hmac
import math
import time

from fastapi import Request

from cfr_ray.registry.keys import KeyRing, Scope, key_hash
from cfr_ray.serving import guards
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.access.rate_limit import RateLimits
from cfr_ray.serving.access.stored_keys import StoredKeys
from cfr_ray.serving.metrics import Metrics
from cfr_ray.serving.protocol import ApiError


class Gate:
    def __init__(
        self,
        admin_digest: bytes | None,
        stored: StoredKeys | None,
        metrics: Metrics,
        *,
        allow_no_key: bool,
    ) -> None:
        """`admin_digest` is that of `CFR_API_KEY`. An export has no `stored` keys."""
        self._admin_hash = admin_digest.hex() if admin_digest else None
        self._stored, self._metrics, self._allow_no_key = stored, metrics, allow_no_key
        self._rates = RateLimits()

    @property
    def problems(self) -> list[str]:
        return self._stored.problems if self._stored else []

    @property
    def user_secret(self) -> str | None:
        return self._stored.user_secret if self._stored else None

    async def needs_key(self) -> bool:
        return self._needs_key(await self._ring())

    async def admit(self, request: Request, scope: Scope, *, is_public: bool = False) -> Caller:
        """Return the caller, or raise ApiError unless their key has this scope.

        A server with no keys opens `ask` to whoever may call it, and a route that `is_public`.
        It opens every other route only to a direct caller on its own machine.
        """
        ring = await self._ring()
        if not self._needs_key(ring):
            if is_public or scope == "ask":
                guards.check_keyless_caller(request, allow_open=self._allow_no_key)
            else:
                guards.check_local_caller(request)
            return Caller()
        caller, rate_limit = self._identify(guards.sent_key(request), ring)
        assert caller.name is not None
        request.state.key_name = caller.name
        self._metrics.key_requests.labels(caller.name).inc()
        if not caller.may(scope):
            message = f"This needs a key with the scope {scope}, which {caller.name} lacks."
            raise ApiError(403, "insufficient_scope", message)
        if rate_limit and (wait := self._rates.wait(caller.name, rate_limit, time.monotonic())):
            seconds = math.ceil(wait)
            message = (
                f"The key {caller.name} may send {rate_limit:,} requests a minute. "
                f"Try again in {seconds} s."
            )
            raise ApiError(429, "rate_limit_exceeded", message, retry_seconds=seconds)
        return caller

    async def _ring(self) -> KeyRing | None:
        return await self._stored.current() if self._stored else KeyRing()

    def _needs_key(self, ring: KeyRing | None) -> bool:
        return self._admin_hash is not None or ring is None or ring.required

    def _identify(self, key: str | None, ring: KeyRing | None) -> tuple[Caller, int | None]:
        """Return the key's holder and its rate limit."""
        sent = key_hash(key) if key else ""
        # It comes from the key itself, so nobody else can compute it from the stored hash.
        salt = hashlib.sha256(f"cache {key}".encode()).hexdigest()
        if self._admin_hash and hmac.compare_digest(sent, self._admin_hash):
            return Caller(guards.KEY_VARIABLE, cache_salt=salt), None
        if ring is None:
            message = "The server cannot read its keys from MLflow yet. Try again."
            raise ApiError(503, "keys_unavailable", message)
        for name, stored in ring.keys.items():
            if key and hmac.compare_digest(sent.encode(), stored.sha256.encode()):
                domains = None if stored.domains is None else frozenset(stored.domains)
                caller = Caller(name, frozenset(stored.scopes), domains, salt, stored.no_teacher)
                return caller, stored.rate_limit
        raise ApiError(401, "invalid_api_key", "Send the key as `Authorization: Bearer KEY`.")
