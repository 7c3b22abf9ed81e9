"""A stand-in for CUDA graphs on the CPU. It replays the operators that it saw, on the same tensors, with no Python."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tuner.training.checkpoint.storages import storages_of


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.before = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        if operator.namespace == "profiler":
            return operator(*arguments, **options or {})
        for key, storage in storages_of(tensors_in((arguments, options))).items():
            self.before.setdefault(key, (storage, storage.clone()))
        result = operator(*arguments, **options or {})
        self.calls.append((operator, arguments, options or {}, result))
        return result

    def replay(self):
        with torch.no_grad():
            for operator, arguments, options, result in self.calls:
                for old, new in zip(tensors_in(result), tensors_in(operator(*arguments, **options)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class OpRecorder:
    def __init__(self, device):
        self.rehearsal = nullcontext

    def record(self, launch):
        recording = Recording()
        with torch.random.fork_rng():
            try:
                with recording:
                    return launch(), recording.replay
            finally:  # a capture runs nothing
                for storage, before in recording.before.values():
                    storage.copy_(before)
