"""Recording a function's GPU work once, to replay it with no Python between its kernels."""

from collections.abc import Callable

import torch
from torch import Tensor


class Graphs:
    """CUDA graphs that share their working memory, so a result lasts until any next replay."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that repeats `work` on whatever its tensors then hold.

        `work` also runs once here, since kernels must be compiled before they are recorded.
        """
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):  # This restores the stream even if the capture fails.
            work()
            # "thread_local" lets the embedders go on using the GPU from their own threads.
            with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
                result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
