"""The RouterActor, at the root of the reduce tree. It sums moments and solves routers."""

from collections.abc import Callable
from typing import Any


class RouterActor:
    """It keeps no state, so a restart loses nothing."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)
