"""Stand-ins for a GPU: its graphs, and its memory apart from the host's."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

READS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"}


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class RecordedGraphs(TorchDispatchMode):
    """Like a CUDA graph, a replay repeats the operations on the same memory, with no Python.

    A capture may neither read a value nor make a tensor from the host's data.
    """

    def __init__(self):
        super().__init__()
        self.captures = self.replays = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        if name in READS | {"lift_fresh"}:
            raise RuntimeError(f"{name} is not permitted when stream is capturing")
        result = operation(*arguments, **(options or {}))
        self._calls.append((operation, arguments, options or {}, result))
        return result

    def capture(self, work):
        work()
        self.captures += 1
        self._calls = calls = []
        with self:
            result = work()

        def replay():
            self.replays += 1
            for operation, arguments, options, kept in calls:
                made = operation(*arguments, **options)
                for old, new in zip(tensors_in(kept), tensors_in(made), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return result

        return replay


class MetaDevice(TorchDispatchMode):
    """For a model on the `meta` device. It counts the host's reads, which give zeros.

    Only a copy may have tensors of both the host and the device. One that blocks counts as a read.
    """

    def __init__(self):
        super().__init__()
        self.reads = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, options = operation.overloadpacket.__name__, options or {}
        tensors = tensors_in(arguments, options)
        if not any(each.is_meta for each in tensors):
            return operation(*arguments, **options)
        first = tensors[0]
        to_host = any(each == torch.device("cpu") for each in tree_leaves((arguments, options)))
        if name in READS or (name in ("to", "_to_copy") and to_host):
            self.reads += 1
            return operation(torch.zeros(first.shape, dtype=first.dtype), *arguments[1:], **options)
        on_host = [each for each in tensors if each.is_cpu and each.dim()]
        is_upload = name == "copy_" and first.is_meta
        self.reads += bool(is_upload and on_host and not any(arguments[2:]))
        assert is_upload or not on_host, f"{name} has tensors on two devices"
        return operation(*arguments, **options)
