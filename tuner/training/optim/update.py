"""One update, from batches to changed weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from tuner.spec.settings.blocks import Loop
from tuner.training.data.batches import Batches, has_only_ignored_labels
from tuner.training.devices import to_numbers
from tuner.training.optim.fusing import can_skip_on_device, step_unless
from tuner.training.optim.reductions import (
    NUMBER_TYPES,
    LossFunction,
    Terms,
    clip,
    copied_mean,
    gradient_values,
    mean_of,
    terms_with_loss,
    total_norm,
    weighted_mean,
)
from tuner.training.optim.statistics import StatisticsBackup
from tuner.training.optim.tally import QueuedUpdate, UpdateTally
from tuner.training.precision import autocast, gradient_scaler
from tuner.training.ranks import GradientSync, Ranks
from tuner.training.state.modes import set_optimizer_modes
from tuner.training.state.registry import StateRegistry


class Updater:
    """Runs the backward pass and the optimizers, with accumulation, mixed precision, clipping and skipping.

    Args:
        loop: The settings of the update.
        device: Where the trial trains.
        ranks: The ranks over which gradients are averaged.
        registry: The task's state.
        log: Takes the name and value of each term of an update that was applied.
    """

    def __init__(
        self,
        *,
        loop: Loop,
        device: torch.device,
        ranks: Ranks,
        registry: StateRegistry,
        log: Callable[[str, Any], None],
    ) -> None:
        self.scaler = gradient_scaler(loop, device)
        self.tally = UpdateTally(loop.diverge_after, log)
        self.after_backward: Callable[[list[torch.Tensor]], None] | None = None
        self._loop = loop
        self._device = device
        self._ranks = ranks
        self._registry = registry
        self._syncs: dict[str, tuple[list[int], GradientSync]] = {}

    def update(self, loss_function: LossFunction, optimizers: Sequence[Optimizer], batches: Batches) -> Terms:
        """Steps the optimizers on the mean loss of the batches, unless it or its gradient is not finite.

        Returns:
            The detached mean of each term of the loss.
        """
        terms, queued = self.launch(loss_function, optimizers, batches)
        if queued:
            self.tally.add_queued(queued, batches)
        return terms

    def launch(
        self, loss_function: LossFunction, optimizers: Sequence[Optimizer], batches: Batches
    ) -> tuple[Terms, QueuedUpdate | None]:
        """Does what `update` does, but returns an update that the device decides on, and leaves it to be tallied."""
        name = self._name_of(optimizers)
        parameters = _trainable_parameters(optimizers)
        statistics = StatisticsBackup(self._registry.statistics)
        set_optimizer_modes(optimizers, training=True)

        backward = partial(self._backward, loss_function, optimizers, parameters, batches, name)
        terms, has_gradient = backward()
        gradients = self._unscaled_gradients(optimizers, parameters)
        if self.after_backward:
            self.after_backward(parameters)
        has_gradient = has_gradient and bool(gradients)
        norm = total_norm(gradients) if gradients else torch.zeros((), device="cpu")
        has_to_wait = not gradients or not self._device_can_decide(optimizers, batches)
        ranks_with_gradient, ranks_that_wait = self._ranks.sums(has_gradient, has_to_wait)

        if ranks_with_gradient and not ranks_that_wait:
            whole_loss = self._over_all_ranks(terms["loss"], norm, batches)
            # Zero times a number is NaN just if that is not finite. It takes fewer kernels than `isfinite`.
            is_skipped = (whole_loss + norm).mul(0).nan_to_num(1).float()
            clip(gradients, norm, self._loop)
            step_unless(optimizers, is_skipped)
            statistics.restore(only_if=is_skipped)
            scale = self.scaler.scale(torch.ones_like(is_skipped)) if self.scaler else 1.0
            self._update_scale(gradients)
            return terms, QueuedUpdate(name, {**terms, "loss": whole_loss}, norm, is_skipped, scale)

        self.tally.settle()  # updates are counted in their order
        own_loss, norm_read = _loss_and_norm(terms["loss"], norm, batches)
        (loss,) = self._ranks.sums(own_loss)
        counted = batches
        if math.isfinite(loss) and math.isfinite(norm_read) and ranks_with_gradient:
            clip(gradients, norm, self._loop)
            _step(optimizers, closure=lambda: backward()[0]["loss"])
            self.tally.add_applied(name, {**terms, "loss": loss, "gradient_norm": norm_read})
        else:
            statistics.restore()
            if math.isnan(loss):
                counted = self._without_masked(batches)
            if not batches.total:
                self.tally.add_empty()
            elif counted.total == batches.total:
                self.tally.add_skipped(name, loss, has_gradient=bool(ranks_with_gradient), scale=self._scale())

        self._update_scale(gradients)
        if counted.total < batches.total:
            return self.launch(loss_function, optimizers, counted)
        return terms, None

    def numbers_to_log(self) -> dict[str, float]:
        """Returns the scaler's scale, if there is a scaler, and the number of skipped updates."""
        numbers: dict[str, float] = {}
        if self.scaler:
            numbers["scaler_scale"] = self._scale()
        numbers["skipped_updates"] = self.tally.skipped
        return numbers

    def state_dict(self) -> dict[str, Any]:
        return {**self.tally.state_dict(), "scaler": self.scaler.state_dict() if self.scaler else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tally.load_state_dict(state)
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])

    def _device_can_decide(self, optimizers: Sequence[Optimizer], batches: Batches) -> bool:
        """Returns whether the device can apply or skip this update by itself, so that the host need not wait."""
        if not all(map(can_skip_on_device, optimizers)):
            return False
        # If one of several batches has only masked labels, the host has to repeat the update without it.
        return len(batches) * self._ranks.size == 1 or not batches.may_be_masked()

    def _over_all_ranks(self, loss: torch.Tensor, norm: torch.Tensor, batches: Batches) -> torch.Tensor:
        """Returns the mean loss of all ranks' examples, on the device of the norm."""
        if self._ranks.size == 1:
            return loss
        whole = torch.zeros_like(norm, dtype=torch.promote_types(norm.dtype, torch.float32))
        if examples := sum(batches.sizes):
            whole.add_(loss, alpha=examples / batches.total)
        self._ranks.add_up(whole)
        return whole

    def _scale(self) -> float:
        return self.scaler.get_scale() if self.scaler else 1.0

    def _update_scale(self, gradients: list[torch.Tensor]) -> None:
        if self.scaler and gradients:
            self.scaler.update()

    def _name_of(self, optimizers: Sequence[Optimizer]) -> str:
        """Returns the name under which an update of these optimizers is logged. An update of all has none."""
        if len(optimizers) >= len(self._registry.optimizers):
            return ""
        return "+".join(self._registry.names.get(id(optimizer), "optimizer") for optimizer in optimizers)

    def _backward(
        self,
        loss_function: LossFunction,
        optimizers: Sequence[Optimizer],
        parameters: list[torch.Tensor],
        batches: Batches,
        name: str,
    ) -> tuple[Terms, bool]:
        """Leaves the gradient of the mean loss over all examples of all batches on all ranks.

        Returns:
            The mean of each term on this rank, and whether any of its batches gave a gradient.
        """
        sync = self._gradient_sync(name, parameters)
        for optimizer in optimizers:
            optimizer.zero_grad()
        means: dict[str, list[tuple[torch.Tensor, int]]] = defaultdict(list)
        has_gradient = False

        def weighted_loss(batch: Any, size: int) -> torch.Tensor:
            nonlocal has_gradient
            with autocast(self._loop, self._device):
                terms = terms_with_loss(loss_function(batch))
            for key, value in terms.items():
                if isinstance(value, NUMBER_TYPES):
                    means[key].append((copied_mean(value), size))
            loss = mean_of(terms["loss"])
            if not size and not loss.isfinite():
                return torch.zeros_like(loss)  # a weight of 0 would not cancel a mean over nothing
            has_gradient |= loss.requires_grad and size > 0
            weight = size * self._ranks.size / (batches.total or 1)  # DDP divides by the number of ranks
            if weight != 1:
                loss = loss * weight
            if self.scaler and loss.requires_grad:
                return self.scaler.scale(loss)
            return loss

        for index, (batch, size) in enumerate(zip(batches, batches.sizes, strict=True)):
            if sync:
                loss = sync.forward(partial(weighted_loss, batch, size), is_last=index == len(batches) - 1)
            else:
                loss = weighted_loss(batch, size)
            if not loss.requires_grad or not parameters:
                continue
            if name:
                self._backward_into(parameters, loss)
            else:
                loss.backward()
        if sync:
            sync.finish()
        return {key: weighted_mean(of_batches) for key, of_batches in means.items()}, has_gradient

    def _backward_into(self, parameters: list[torch.Tensor], loss: torch.Tensor) -> None:
        """Adds to the gradients of these parameters alone."""
        if not _has_reentrant_checkpoint(loss):
            loss.backward(inputs=parameters)
            return
        # Reentrant checkpointing refuses `inputs`, so the others' gradients are computed and thrown away.
        own = set(parameters)
        others = {other: other.grad for other in self._registry.parameters().values() if other not in own}
        for parameter in others:
            parameter.grad = None
        loss.backward()
        for parameter, gradient in others.items():
            parameter.grad = gradient

    def _gradient_sync(self, name: str, parameters: list[torch.Tensor]) -> GradientSync | None:
        if self._ranks.size == 1:
            return None
        key = [id(parameter) for parameter in parameters]
        if name not in self._syncs or self._syncs[name][0] != key:  # layers may be unfrozen on the way
            self._syncs[name] = key, GradientSync(self._ranks, parameters, self._registry.modules)
        return self._syncs[name][1]

    def _unscaled_gradients(
        self, optimizers: Sequence[Optimizer], parameters: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        gradients = gradient_values(parameters)
        if not self.scaler or not gradients:
            return gradients
        for optimizer in optimizers:
            self.scaler.unscale_(optimizer)
        return gradient_values(parameters)  # unscaling replaces a sparse gradient

    def _without_masked(self, batches: Batches) -> Batches:
        """Returns the batches with no weight on those whose labels are all masked, since their mean is 0 / 0."""
        sizes = list(batches.sizes)
        for index, batch in enumerate(batches):
            if has_only_ignored_labels(batch):
                sizes[index] = 0
        return Batches(batches, sizes, self._ranks.total(sum(sizes)))


def _trainable_parameters(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]


def _loss_and_norm(loss: torch.Tensor, norm: torch.Tensor, batches: Batches) -> tuple[float, float]:
    """Returns this rank's share of the loss, and the gradient's norm. It is the one wait for a GPU in an update."""
    mean_loss, norm_read = to_numbers([loss, norm])
    share = sum(batches.sizes) / (batches.total or 1)
    if not share:
        return 0.0, norm_read
    return mean_loss * share, norm_read


def _step(optimizers: Sequence[Optimizer], closure: Callable[[], Any]) -> None:
    for optimizer in optimizers:
        if isinstance(optimizer, LBFGS):
            optimizer.step(closure)
        else:
            optimizer.step()


def _has_reentrant_checkpoint(loss: torch.Tensor) -> bool:
    waiting = [loss.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if "Checkpoint" in type(node).__name__:
            return True
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
    return False
