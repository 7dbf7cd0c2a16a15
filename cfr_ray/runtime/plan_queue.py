"""The actor through which the driver hands plans to training workers that are already running."""

import asyncio
from typing import Any


class PlanQueue:
    """It holds one plan at a time, as bytes, so that it imports nothing."""

    def __init__(self) -> None:
        self._changed = asyncio.Condition()
        self._plan: bytes | None = None
        self._number = self._steps = self._starts = 0
        self._controller: Any = None

    async def put(self, number: int, plan: bytes) -> None:
        async with self._changed:
            self._number, self._plan, self._steps = number, plan, 0
            self._changed.notify_all()

    async def take(self, after: int) -> tuple[int, bytes | None]:
        """Wait for a later plan than this. Workers that start again get the unfinished one."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._plan and self._number > after)
            return self._number, self._plan

    async def report(self, number: int, steps: int) -> None:
        if number == self._number:
            self._steps = steps

    async def finish(self) -> None:
        async with self._changed:
            self._plan = None
            self._changed.notify_all()

    async def progress(self, number: int, seconds: float) -> tuple[int, bool]:
        """The steps taken, and whether the plan is finished. It waits this long for that."""
        try:
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(lambda: self._number == number and not self._plan)
        except TimeoutError:
            return self._steps, False
        return self._steps, True

    async def count_start(self) -> None:
        self._starts += 1

    async def starts(self) -> int:
        return self._starts

    async def set_controller(self, controller: Any) -> None:
        async with self._changed:
            self._controller = controller
            self._changed.notify_all()

    async def controller(self) -> Any:
        async with self._changed:
            return await self._changed.wait_for(lambda: self._controller)
