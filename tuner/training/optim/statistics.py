"""Takes a bad batch back out of batch normalisation's running statistics."""

from __future__ import annotations

from collections import defaultdict

import torch


class StatisticsBackup:
    """A copy of some buffers. It joins them, since a kernel for each would cost a small model a tenth of its update."""

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        alike: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
        for buffer in buffers:
            alike[buffer.device, buffer.dtype].append(buffer if buffer.ndim == 1 else buffer.view(-1))
        self._copies = [(group, torch.cat(group)) for group in alike.values()]

    def restore(self, only_if: torch.Tensor | None = None) -> None:
        """Puts the copied values back. With a tensor, the device decides whether to."""
        for group, copy in self._copies:
            if only_if is not None:
                copy = torch.where(only_if.to(copy.device, torch.bool), copy, torch.cat(group))
            torch._foreach_copy_(group, copy.split([buffer.shape[0] for buffer in group]))
