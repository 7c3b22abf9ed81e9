"""Reads and writes the state of one object: a tensor, a module, an optimizer or a generator."""

from __future__ import annotations

import copy
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.nn.parameter import is_lazy

from tuner.training.checksums import checksum
from tuner.training.data.batches import is_expanded
from tuner.training.introspection.kinds import Kind, kind_of
from tuner.training.introspection.members import attributes_of

Array = torch.Tensor | np.ndarray
MAX_SMALL_BYTES = 2**16  # a tensor up to this size is copied wherever that is simpler than finding out if it must be


def size_in_bytes(array: Array) -> int:
    """Returns the size of an array's or a tensor's elements."""
    if isinstance(array, np.ndarray):
        return array.nbytes
    return array.numel() * array.element_size()


def digest(array: Array) -> tuple[Any, ...]:
    """Tells whether an array has changed. A tensor's version would miss writes through `.data` or NumPy."""
    if isinstance(array, np.ndarray):
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return array.shape, str(array.dtype), xxhash.xxh3_128_hexdigest(data.data)
    if array.is_sparse:
        entries = array.detach().coalesce()
        return digest(entries.indices()), digest(entries.values())
    if array.layout is not torch.strided or array.is_quantized or array.is_meta or array.is_nested:
        return (array._version,)
    return tuple(array.shape), str(array.dtype), checksum(array)


def compact(array: Array) -> Array:
    """The array as it is saved. A slice is copied, since `torch.save` would write all that it was cut from."""
    if isinstance(array, np.ndarray):
        return array
    tensor = array.detach()
    if tensor.layout is not torch.strided or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return tensor
    tensor = tensor.as_subclass(torch.Tensor)  # a file that names a subclass would not load
    if tensor.untyped_storage().nbytes() > size_in_bytes(tensor):
        return tensor.clone()
    return tensor


def overwrite(array: Array, saved: Array) -> None:
    """Gives an array the saved values in place, so that its aliases and views get them too."""
    if isinstance(array, np.ndarray):
        if array.shape != saved.shape:
            array.resize(saved.shape, refcheck=False)
        if array.flags.writeable:
            array[...] = saved
        return
    source = torch.as_tensor(saved)
    if array.shape != source.shape or array.dtype != source.dtype:
        array.data = source.to(array.device, copy=True)
    elif digest(array) != digest(source) and not is_expanded(array):
        with torch.inference_mode(array.is_inference()):
            array.detach().copy_(source)


def map_tensors(state: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of a state's containers, with the function's result in place of each tensor."""
    if isinstance(state, torch.Tensor):
        return function(state)
    if type(state) in (list, tuple):
        return type(state)(map_tensors(item, function) for item in state)
    if isinstance(state, deque):
        return deque((map_tensors(item, function) for item in state), state.maxlen)
    if not isinstance(state, dict):
        return state
    mapped = copy.copy(state)
    for key, item in state.items():
        mapped[key] = map_tensors(item, function)
    return mapped


def placement_of(state: Any, device: torch.device) -> list[bool]:
    """Whether each tensor of a state is on the trial's device. Files load on the CPU, so this is saved with it."""
    placement: list[bool] = []
    map_tensors(state, lambda tensor: placement.append(tensor.device.type == device.type))
    return placement


def placed(state: Any, placement: list[bool], device: torch.device) -> Any:
    """The state with each tensor on the kind of device that it came from."""
    is_on_device = iter(placement)
    return map_tensors(state, lambda tensor: tensor.to(device) if next(is_on_device) else tensor)


def state_of(value: Any) -> Any:
    """Returns the state of a tensor, a random generator, or an object with a `state_dict`."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.RandomState | torch.Generator):
        return value.get_state()
    state = value.state_dict()
    if isinstance(value, nn.Module):
        for key in [key for key, entry in state.items() if is_lazy(entry)]:
            del state[key]  # a lazy layer that has not run yet
    return state


def load_state_into(value: Any, state: Any) -> None:
    """Restores what `state_of` gave, in place."""
    if isinstance(value, torch.Tensor):
        value.detach().copy_(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, random.Random):
        value.setstate(state)
    elif isinstance(value, np.random.RandomState | torch.Generator):
        value.set_state(state)
    elif isinstance(value, nn.Module):
        _load_module(value, state)
    elif kind_of(value) is Kind.OPTIMIZER:
        _load_optimizer(value, copy.deepcopy(state))
    else:
        value.load_state_dict(copy.deepcopy(state))  # it may keep what it is given, and a state is loaded twice


def _load_module(module: nn.Module, state: Any) -> None:
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    lazy = {name for name, tensor in tensors if is_lazy(tensor)}
    if not lazy:
        module.load_state_dict(state)
        return
    result = module.load_state_dict(state, strict=False)
    if misfits := sorted({*result.missing_keys, *result.unexpected_keys}.difference(lazy)):
        raise KeyError(f"{', '.join(misfits)} is in only one of them")


def _load_optimizer(optimizer: Any, state: Any) -> None:
    """Keeps each optimizer's own groups and state dict, which torch replaces and a wrapper or the task may share."""
    wrapped = [member for member in attributes_of(optimizer).values() if kind_of(member) is Kind.OPTIMIZER]
    owners = [owner for owner in (optimizer, *wrapped) if {"param_groups", "state"} <= attributes_of(owner).keys()]
    before = [(owner, owner.param_groups, owner.state) for owner in owners]
    optimizer.load_state_dict(state)
    for owner, groups, entries in before:
        for group, loaded in zip(groups, owner.param_groups, strict=True):
            if group is not loaded:
                group.clear()
                group.update(loaded)
        if entries is not owner.state:
            entries.clear()
            entries.update(owner.state)
        owner.param_groups = groups
        owner.state = entries
