"""Counting each key's requests of the last minute."""

from collections import defaultdict, deque

_WINDOW_SECONDS = 60


class RateLimits:
    def __init__(self) -> None:
        self._times = defaultdict[str, deque[float]](deque)

    def wait(self, name: str, limit: int, now: float) -> float:
        """Count a request and return 0, or return the seconds until the key may send one."""
        times = self._times[name]
        while times and times[0] <= now - _WINDOW_SECONDS:
            times.popleft()
        if len(times) >= limit:
            return times[-limit] + _WINDOW_SECONDS - now
        times.append(now)
        return 0
