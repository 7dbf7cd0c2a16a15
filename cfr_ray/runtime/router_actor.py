"""The RouterActor, at the root of the reduce tree. It sums moments and solves routers."""

from collections.abc import Callable
from typing import Any

from cfr_ray.errors import CfrError
from cfr_ray.runtime.cuda import require_cuda


class RouterActor:
    """It keeps no state, so a restart loses nothing."""

    def call_on_gpu(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            require_cuda()
            return function(*arguments)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            raise CfrError(
                f"The GPU has no memory left to solve the router. Stop other work on it. ({error})"
            ) from None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)
