"""One captured step, and the form of the batches that it takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tuner.errors import TaskError
from tuner.training.cuda_graph.recorder import CudaRecorder
from tuner.training.cuda_graph.step_run import StepRun, Updates
from tuner.training.data.batches import Batches, labels_in, leaves_of, map_movable
from tuner.training.introspection.kinds import SCALAR_TYPES


def form_of(batches: Batches, device: torch.device) -> Any:
    """Returns a value that is equal for draws that differ in nothing but the contents of tensors on the device."""
    needs_the_host = len(batches) > 1 and batches.may_be_masked()
    return [batches.sizes, needs_the_host, _form_of(batches, device)]


def _form_of(batch: Any, device: torch.device) -> Any:
    if type(batch) is torch.Tensor and batch.device == device and batch.layout is torch.strided:
        return batch.shape, batch.stride(), batch.dtype
    if isinstance(batch, list | tuple):
        return [_form_of(item, device) for item in batch]
    if isinstance(batch, Mapping):
        return [(key, _form_of(value, device)) for key, value in batch.items()]
    if type(batch) in SCALAR_TYPES:
        return batch
    return object()  # which equals no other form


class CapturedStep:
    """The kernels of one step, which read its batches from tensors of their own.

    Args:
        recorder: Captures them.
        launch: Launches a step whose draws give these batches.
        drawn: Batches of the form that replays will get, for each draw. They are not trained on.
        parameters: Those of the optimizers.
    """

    def __init__(
        self,
        recorder: CudaRecorder,
        launch: Callable[[list[Batches]], StepRun],
        drawn: list[Batches],
        parameters: list[torch.Tensor],
    ) -> None:
        own = list(map(_copy_of, drawn))
        self._inputs = _tensors_in(own)
        step, self._replay = recorder.record(lambda: launch(own))
        if step.has_waited:
            raise TaskError("an update waits for the device")
        self._updates = step.updates
        self._draw_of = {id(batches): index for index, batches in enumerate(own)}
        self._own = own  # held, so that no other batches get their ids
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]
        self.are_gradients_shown = False  # an eager step gives the parameters other tensors

    def replay(self, drawn: list[Batches]) -> Updates:
        """Makes the step on these batches. The next replay overwrites the tensors of the updates that it returns."""
        for own, given in zip(self._inputs, _tensors_in(drawn), strict=True):
            own.copy_(given)
        self._replay()
        if not self.are_gradients_shown:
            for parameter, gradient in self._gradients:
                parameter.grad = gradient
            self.are_gradients_shown = True
        return [(update, self._lasting(batches, drawn)) for update, batches in self._updates]

    def _lasting(self, batches: Batches, drawn: list[Batches]) -> Batches:
        """Returns what the tally needs of an update's batches, in tensors that no later replay overwrites."""
        if id(batches) in self._draw_of:
            return drawn[self._draw_of[id(batches)]]
        labels = [[label.clone() for label in labels_in(batch)] for batch in batches]
        return Batches(labels, batches.sizes, batches.total)


def _copy_of(batches: Batches) -> Batches:
    copy = Batches(map_movable(list(batches), torch.clone), batches.sizes, batches.total)
    if not batches.may_be_masked():
        copy.vouch_for(labels_in(copy))
    return copy


def _tensors_in(drawn: list[Batches]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(drawn) if isinstance(leaf, torch.Tensor)]
