"""The executor that each call of an agent gets, and how long its Ray lives."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from cfr_ray.errors import InputError
from cfr_ray.runtime.adaptive import Adaptive
from cfr_ray.runtime.executor import Executor
from cfr_ray.runtime.in_process import InProcess


def new_executor(here: InProcess) -> Executor:
    return Adaptive(here)


class Executors:
    def __init__(self) -> None:
        self.here = InProcess()
        """This process, whose models stay loaded from one call to the next."""
        self.kept: list[ExitStack] = []
        """One for each open `with Agent(...)` block, to close the executors of its calls."""

    @contextmanager
    def for_call(self) -> Iterator[Executor]:
        """After Ctrl-C or a failure, the executor is closed at once, so that no work goes on."""
        with ExitStack() as stack:
            executor = stack.enter_context(closing(new_executor(self.here)))
            try:
                yield executor
            except InputError:
                self._keep(stack)
                raise
            self._keep(stack)

    def _keep(self, stack: ExitStack) -> None:
        if self.kept:
            self.kept[0].push(stack.pop_all())
