"""One update, from batches to changed weights."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import LBFGS, Optimizer

from tuner.errors import TaskError
from tuner.training.batches import Batches
from tuner.training.clipping import clip, gradient_values, total_norm
from tuner.training.precision import autocast, gradient_scaler
from tuner.training.ranks import GradientSync

if TYPE_CHECKING:
    from tuner.training.session import Session

LossFunction = Callable[[Any], Any]
Terms = dict[str, torch.Tensor]
SHORT_RUN = 3


def as_terms(returned: Any) -> Mapping[str, Any]:
    terms = returned if isinstance(returned, Mapping) else {"loss": returned}
    if not isinstance(terms.get("loss"), torch.Tensor | float | int):
        got = f"a dict of {list(terms)}" if terms is returned else type(returned).__name__
        raise TaskError(f'A loss function returns a tensor, or a dict with one under "loss"; got {got}.')
    return terms


def mean_of(value: Any) -> torch.Tensor:
    tensor = value if isinstance(value, torch.Tensor) else torch.tensor(float(value), dtype=torch.float64)
    tensor = tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
    return tensor.mean() if tensor.ndim else tensor


class Updater:
    def __init__(self, session: Session) -> None:
        self.session, self.loop = session, session.leg.loop
        self.scaler = gradient_scaler(self.loop, session.device)
        self.applied = self.skipped = 0
        self.skipped_in_a_row: Counter[str] = Counter()  # for each set of optimizers
        self.why_skipped = ""
        self.after_backward: Callable[[list[torch.Tensor]], None] | None = None
        self._syncs: dict[str, tuple[list[int], GradientSync]] = {}

    def update(self, loss_function: LossFunction, optimizers: Sequence[Optimizer], batches: Batches) -> Terms:
        session, holdings = self.session, self.session.holdings
        is_whole = len(optimizers) >= len(holdings.optimizers)
        name = "" if is_whole else "+".join(holdings.names.get(id(each), "optimizer") for each in optimizers)
        parameters = [
            p for each in optimizers for group in each.param_groups for p in group["params"] if p.requires_grad
        ]
        statistics = [buffer.clone() for buffer in holdings.statistics]

        backward = partial(self._backward, loss_function, optimizers, parameters, batches, name)
        terms, has_gradient = backward()
        gradients = gradient_values(parameters)
        if self.scaler and gradients:
            for optimizer in optimizers:
                self.scaler.unscale_(optimizer)
            gradients = gradient_values(parameters)
        if self.after_backward:
            self.after_backward(parameters)
        # Whether to step is the one thing that each update has to wait on a GPU for.
        norm = total_norm(gradients).item() if gradients else 0.0
        share = sum(batches.sizes) / (batches.total or 1)
        loss, ranks_with_gradient = session.ranks.sums(terms["loss"].item() * share, has_gradient and bool(gradients))

        if math.isfinite(loss) and math.isfinite(norm) and ranks_with_gradient:
            clip(gradients, norm, self.loop)
            for optimizer in optimizers:
                optimizer.step(lambda: backward()[0]["loss"]) if isinstance(optimizer, LBFGS) else optimizer.step()
            self.applied += 1
            self.skipped_in_a_row[name] = 0
            session.log.add_update(name, {**terms, "loss": loss, "gradient_norm": norm})
        else:
            for buffer, before in zip(holdings.statistics, statistics, strict=True):
                buffer.copy_(before)  # the bad batch has been through batch normalisation
            self._count_skip(name, loss, bool(ranks_with_gradient))
        if self.scaler and gradients:
            self.scaler.update()
        return terms

    def _backward(
        self,
        loss_function: LossFunction,
        optimizers: Sequence[Optimizer],
        parameters: list[torch.Tensor],
        batches: Batches,
        name: str,
    ) -> tuple[Terms, bool]:
        """Leaves the gradient of the mean loss over all examples of all batches on all ranks."""
        ranks, sync = self.session.ranks, self._sync(name, parameters)
        for optimizer in optimizers:
            optimizer.zero_grad()
        means: Terms = {}
        has_gradient, own_total = False, sum(batches.sizes)

        def weighted_loss(batch: Any, size: int) -> torch.Tensor:
            nonlocal has_gradient
            with autocast(self.loop, self.session.device):
                terms = as_terms(loss_function(batch))
            for key, value in terms.items():
                if isinstance(value, torch.Tensor | float | int):
                    mean = mean_of(value).detach()
                    means[key] = mean if len(batches) == 1 else means.get(key, 0) + mean * (size / (own_total or 1))
            loss = mean_of(terms["loss"])
            has_gradient |= loss.requires_grad and size > 0
            weight = size * ranks.size / (batches.total or 1)  # DDP divides by the number of ranks
            loss = loss if weight == 1 else loss * weight
            return self.scaler.scale(loss) if self.scaler and loss.requires_grad else loss

        for index, (batch, size) in enumerate(zip(batches, batches.sizes, strict=True)):
            compute = partial(weighted_loss, batch, size)
            loss = sync.forward(compute, is_last=index == len(batches) - 1) if sync else compute()
            if loss.requires_grad and parameters:
                loss.backward(inputs=parameters if name else None)
        if sync:
            sync.finish()
        return means, has_gradient

    def _sync(self, name: str, parameters: list[torch.Tensor]) -> GradientSync | None:
        session = self.session
        if session.ranks.size == 1:
            return None
        key = [id(parameter) for parameter in parameters]
        if name not in self._syncs or self._syncs[name][0] != key:  # layers may be unfrozen on the way
            self._syncs[name] = key, GradientSync(session.ranks, parameters, session.holdings.modules)
        return self._syncs[name][1]

    def _count_skip(self, name: str, loss: float, has_gradient: bool) -> None:
        self.skipped += 1
        if not math.isfinite(loss):
            self.why_skipped = f"the loss was {loss}"
        elif not has_gradient:
            self.why_skipped = "the loss had no gradient for the optimizers' parameters"
        elif self.scaler and self.scaler.get_scale() > 1:
            return  # overflowing is how the scaler finds its scale
        else:
            self.why_skipped = "a gradient was not finite"
        self.skipped_in_a_row[name] += 1

    def divergence(self, *, is_over: bool = False) -> str | None:
        """A trial that ends in a shorter run of skips had no time left to complete the run."""
        run = max(self.skipped_in_a_row.values(), default=0)
        enough = (SHORT_RUN if self.applied else 1) if is_over else self.loop.diverge_after
        return f"{self.why_skipped} in {run} update{'s' * (run > 1)} in a row" if run >= enough else None

    def state_dict(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in ("applied", "skipped", "skipped_in_a_row", "why_skipped")}
        return {**counts, "scaler": self.scaler.state_dict() if self.scaler else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name != "scaler"})
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])
