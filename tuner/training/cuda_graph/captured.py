"""One captured update, and the form of the batches that it takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tuner.errors import TaskError
from tuner.training.cuda_graph.recorder import CudaRecorder
from tuner.training.data.batches import Batches, leaves_of, map_movable
from tuner.training.introspection.kinds import SCALAR_TYPES
from tuner.training.optim.tally import QueuedUpdate

Launch = Callable[[Batches], QueuedUpdate | None]


def form_of(batch: Any, device: torch.device) -> Any:
    """Returns a value that is equal for batches that differ in nothing but the contents of tensors on the device."""
    if type(batch) is torch.Tensor and batch.device == device and batch.layout is torch.strided:
        return batch.shape, batch.stride(), batch.dtype
    if isinstance(batch, list | tuple):
        return [form_of(item, device) for item in batch]
    if isinstance(batch, Mapping):
        return [(key, form_of(value, device)) for key, value in batch.items()]
    if type(batch) in SCALAR_TYPES:
        return batch
    return object()  # which equals no other form


class CapturedUpdate:
    """The kernels of one update, which read a batch from tensors of their own.

    Args:
        recorder: Captures them.
        launch: Launches an update.
        batches: A batch of the form that replays will get. It is not trained on.
        parameters: Those that the update gives gradients.
    """

    def __init__(
        self, recorder: CudaRecorder, launch: Launch, batches: Batches, parameters: list[torch.Tensor]
    ) -> None:
        own = Batches(map_movable(list(batches), torch.clone), batches.sizes, batches.total)
        self._inputs = _tensors_in(own)
        update, self._replay = recorder.record(lambda: launch(own))
        if update is None:
            raise TaskError("the update waits for the device")
        self._update = update
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]
        self.are_gradients_shown = False  # an eager update gives the parameters other tensors

    def replay(self, batches: Batches) -> QueuedUpdate:
        """Updates on a batch. The next replay overwrites the tensors of what it returns."""
        for own, given in zip(self._inputs, _tensors_in(batches), strict=True):
            own.copy_(given)
        self._replay()
        if not self.are_gradients_shown:
            for parameter, gradient in self._gradients:
                parameter.grad = gradient
            self.are_gradients_shown = True
        return self._update


def _tensors_in(batches: Batches) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(batches) if isinstance(leaf, torch.Tensor)]
