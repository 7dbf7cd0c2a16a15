"""The engine on a thread of its own, which does nothing but run the backbone."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future

from cfr_ray.inference.engine import Engine
from cfr_ray.inference.request import Request


class EngineThread:
    def __init__(self, load: Callable[[], Engine]) -> None:
        """`load` runs on the thread too, as no other may start OpenMP's threads."""
        self.batch_sizes: Counter[int] = Counter()
        self._listeners: dict[Request, Callable[[], None]] = {}
        self._backbone: Future[None] | None = None
        self._asking = threading.Lock()
        self._work, loaded = threading.Event(), Future[Engine]()
        self.thread = threading.Thread(target=self._run, args=(load, loaded), daemon=True)
        self.thread.start()
        self.engine = loaded.result()
        self.prepare = self.engine.prepare

    def load_backbone(self) -> Future[None]:
        """Have the thread load the backbone, unless it has done so. Any thread may call this."""
        with self._asking:
            if self._backbone is None or (self._backbone.done() and self._backbone.exception()):
                self._backbone = Future()
                self._backbone.set_running_or_notify_cancel()  # So that no caller can cancel it.
                self._work.set()
            return self._backbone

    async def finish(self, request: Request, moved: Callable[[], None] = lambda: None) -> None:
        """`moved` is called on the engine's thread, whenever the answer has grown."""
        done, loop = asyncio.Event(), asyncio.get_running_loop()

        def listener() -> None:
            moved()
            if request.done:
                loop.call_soon_threadsafe(done.set)

        self._listeners[request] = listener
        try:
            self.engine.submit(request)
            self._work.set()
            await done.wait()
        except asyncio.CancelledError:
            request.cancelled = True
            raise
        finally:
            del self._listeners[request]
        if request.error:
            raise request.error

    def _run(self, load: Callable[[], Engine], loaded: Future[Engine]) -> None:
        try:
            loaded.set_result(engine := load())
        except BaseException as error:
            loaded.set_exception(error)
            return
        while True:
            self._work.clear()
            if (backbone := self._backbone) and not backbone.done():
                try:
                    engine.runner.keep([])
                    backbone.set_result(None)
                except Exception as error:
                    backbone.set_exception(error)
            if not engine.busy:
                self._work.wait()
            self._step(engine)

    def _step(self, engine: Engine) -> None:
        moved = engine.step()
        if size := sum(request.generation is not None for request in moved):
            self.batch_sizes[size] += 1
        for request in moved:
            if listener := self._listeners.get(request):
                listener()
