"""What the ranks of one trial do together. With one rank, each of these costs nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """One process's place among those of a trial. Every rank has to make the same calls, in the same order."""

    rank: int = 0
    size: int = 1

    def gather(self, value: T) -> list[T]:
        """Returns each rank's value, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def from_first(self, make: Callable[[], T]) -> T:
        """Runs `make` on rank 0 alone. The others wait for its result."""
        result: Any = self.gather(make() if self.rank == 0 else None)[0]
        return result

    def sums(self, *numbers: float) -> Sequence[float]:
        """Returns the sum of each number over all ranks."""
        if self.size == 1:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor)
        return tensor.tolist()

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replaces a tensor with its sum over all ranks. On a GPU that is queued, and the host does not wait."""
        if self.size > 1:
            dist.all_reduce(tensor)

    def total(self, count: int) -> int:
        """Returns the sum of a count over all ranks."""
        return int(self.sums(count)[0])

    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives the tensors the values that they have on rank 0."""
        if self.size == 1:
            return
        for tensor in tensors:
            if not is_lazy(tensor):
                dist.broadcast(tensor.detach(), src=0)


class _Loss(nn.Module):
    """Lets DDP see a loss function as a forward pass, whichever methods of whichever modules it calls."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        super().__init__()
        self.tracked = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        return compute()


class GradientSync:
    """DDP for the dense parameters of one set of optimizers. NCCL has no sparse sum, so those are gathered."""

    def __init__(self, ranks: Ranks, parameters: list[torch.Tensor], modules: Iterable[nn.Module]) -> None:
        self.ranks = ranks
        sparse = sparse_parameters(modules)
        self._sparse = [parameter for parameter in parameters if parameter in sparse]
        self.dense = [parameter for parameter in parameters if parameter not in sparse]
        self._ddp: DistributedDataParallel | None = None
        if self.dense:
            self._ddp = DistributedDataParallel(_Loss(self.dense), find_unused_parameters=True)

    def forward(self, compute: Callable[[], torch.Tensor], *, is_last: bool) -> torch.Tensor:
        """Computes one batch's loss under DDP. Only the last batch of an update synchronises."""
        if self._ddp is None:
            return compute()

        def compute_with_a_graph() -> torch.Tensor:
            # A rank whose loss has no gradient still has to take part in the backward pass.
            loss = compute()
            if loss.requires_grad:
                return loss
            return loss + 0 * self.dense[0].sum()

        if is_last:
            return torch.as_tensor(self._ddp(compute_with_a_graph))
        with self._ddp.no_sync():
            return torch.as_tensor(self._ddp(compute_with_a_graph))

    def finish(self) -> None:
        """Averages the sparse gradients, after the last backward pass."""
        for parameter in self._sparse:
            own = None
            if parameter.grad is not None:
                own = parameter.grad.coalesce().cpu()
            if shares := [share for share in self.ranks.gather(own) if share is not None]:
                parameter.grad = (sum(shares[1:], shares[0]) / self.ranks.size).to(parameter.device)


def sparse_parameters(modules: Iterable[nn.Module]) -> set[torch.Tensor]:
    """Returns the weights of the embeddings that have sparse gradients."""
    layers = (layer for module in modules for layer in module.modules())
    return {layer.weight for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse}
