"""Keeps a cached module's weights on the device from one trial to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tuner.training.checksums import read_all
from tuner.training.state.values import digest

Signature = tuple[Any, ...]


def _signatures(tensors: Sequence[torch.Tensor]) -> list[Signature]:
    return read_all(lambda tensor: (tensor.device, tensor.stride(), *digest(tensor)), tensors)


@dataclass
class _Copy:
    tensor: torch.Tensor
    signature: Signature  # as it was when it had just been copied
    source: Signature  # of the parameter on the host, likewise
    is_in_use: bool = True  # by the current trial


class DeviceCopies:
    """The copies that `trial.prepare` has made of one cached value's parameters.

    Every trial's `setup` finds the parameters on the host, as the first one did. `move` then gives them their earlier
    copies, wherever both sides are as they were. So it has the very result of `Module.to`.

    Args:
        parameters: The value's parameters, as it was made.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        # A subclass may do more as it moves, as a quantized parameter does.
        self._parameters = {id(parameter): parameter for parameter in parameters if type(parameter) is nn.Parameter}
        self._copies: dict[int, _Copy] = {}  # by the parameter's id

    def lacks_some_of(self, module: nn.Module) -> bool:
        """Returns whether `move` will need more of the device's memory than the copies have now."""
        return any(id(parameter) not in self._copies for parameter in self._on_host(module))

    def move(self, module: nn.Module, device: torch.device) -> None:
        """Moves those of a module's parameters that belong to the cached value."""
        parameters = self._on_host(module)
        if not parameters:
            return
        made = {}
        for parameter, source in zip(parameters, _signatures(parameters), strict=True):
            made[id(parameter)] = self._intact(id(parameter), source) or _copied(parameter, source, device)
        module._apply(lambda tensor: made[id(tensor)].tensor if id(tensor) in made else tensor)
        for identity, copy in made.items():
            copy.is_in_use = True
            if not self._parameters[identity].is_cpu:
                copy.tensor = self._parameters[identity]  # so that a trial which casts or offloads it frees the memory
        self._copies.update(made)

    def detach(self) -> None:
        """Takes the copies over from the parameters, which are about to get their data on the host back."""
        for copy in self._copies.values():
            copy.tensor = copy.tensor.data
            copy.is_in_use = False

    def drop_unused(self) -> None:
        """Frees the copies that `move` has not given to the current trial."""
        self._copies = {identity: copy for identity, copy in self._copies.items() if copy.is_in_use}

    def clear(self) -> None:
        """Frees all copies that no parameter holds."""
        self._copies.clear()

    def _on_host(self, module: nn.Module) -> list[torch.Tensor]:
        own = [parameter for parameter in module.parameters() if id(parameter) in self._parameters]
        return [parameter for parameter in own if parameter.is_cpu and parameter.layout is torch.strided]

    def _intact(self, identity: int, source: Signature) -> _Copy | None:
        copy = self._copies.pop(identity, None)
        if copy and copy.source == source and _signatures([copy.tensor]) == [copy.signature]:
            return copy
        return None


def _copied(parameter: torch.Tensor, source: Signature, device: torch.device) -> _Copy:
    tensor = parameter.detach().to(device)
    return _Copy(tensor, _signatures([tensor])[0], source)
