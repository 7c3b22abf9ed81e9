"""Chooses a trial's device, and reads numbers back from it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from tuner.errors import DeviceError

DEVICE_VARIABLE = "TUNER_DEVICE"
MAX_PENDING_VALUES = 512  # of one metric, before they are added up


def choose_device(*, has_gpu: bool | None = None) -> torch.device:
    """Returns where a trial trains. The environment variable `TUNER_DEVICE` overrides the choice.

    Args:
        has_gpu: Whether the trial was granted a GPU. With None, it takes one if torch finds one.

    Raises:
        DeviceError: If torch cannot compute on that device. A trial never falls back to the CPU.
    """
    if name := os.environ.get(DEVICE_VARIABLE):
        return _checked(name, f"{DEVICE_VARIABLE} is {name!r}", "Name a device that torch has, or unset it.")
    if has_gpu is None:
        has_gpu = torch.cuda.is_available()
    if not has_gpu:
        return torch.device("cpu")
    fix = "Install a build of torch that suits the GPU and its driver, or set `resources: {gpu: 0}` to use the CPU."
    return _checked("cuda", "the trial has a GPU", fix)


def why_no_gpu() -> str | None:
    """Returns why a trial could get no GPU in this process, or None if it might.

    Where there is a GPU this leaves CUDA alone, since the task's imports may still choose which ones it sees.
    """
    if os.environ.get(DEVICE_VARIABLE) or torch.cuda.device_count():
        return None
    try:
        torch.ones(1, device="cuda")
    except Exception as error:
        return f"torch {torch.__version__} finds none here: {_in_one_line(error)}"
    return None


def is_poisoned() -> bool:
    """Returns whether the device that this process uses has stopped working.

    After a failed kernel, every later CUDA call fails too. Each library words that differently, and a task may have
    caught the error, so the only sure way to know is to try.
    """
    if not torch.cuda.is_initialized() and not os.environ.get(DEVICE_VARIABLE):
        return False
    try:
        device = choose_device(has_gpu=True)
        if device.type == "cuda":  # a graph's capture that could not be ended breaks only the random generator
            with torch.random.fork_rng([device]):
                torch.rand(1, device=device)
    except (DeviceError, RuntimeError):
        return True
    return False


def describe(device: torch.device) -> str:
    """Returns the device for people to read, like `cuda:0 (NVIDIA H100)`."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def to_numbers(values: Sequence[Any]) -> list[Any]:
    """Returns the values with a Python number for each tensor, none of which may have dimensions.

    It waits once for each device and type among them, where `item` would wait for each tensor.
    """
    numbers = list(values)
    positions: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for position, value in enumerate(values):
        if not isinstance(value, torch.Tensor):
            continue
        if value.is_cpu:
            numbers[position] = value.item()
        else:
            positions[value.device, value.dtype].append(position)
    for group in positions.values():
        stacked = torch.stack([values[position] for position in group])
        for position, number in zip(group, stacked.tolist(), strict=True):
            numbers[position] = number
    return numbers


class Readout:
    """Numbers on their way to the host. On a GPU the copy is queued behind the work that computes them.

    Args:
        values: Numbers, and tensors without dimensions. What they hold now is read, even if they change later.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._on_gpu = [position for position, value in enumerate(values) if getattr(value, "is_cuda", False)]
        self.is_deferred = bool(self._on_gpu)
        if not self.is_deferred:
            self._values = to_numbers(values)
            return
        self._values = list(values)
        device = values[self._on_gpu[0]].device
        self._copy = torch.stack([values[position].to(device) for position in self._on_gpu]).to(
            "cpu", non_blocking=True
        )
        self._copied = torch.cuda.current_stream(device).record_event()

    def numbers(self) -> list[float]:
        """Returns the numbers. It waits for their own copy, and not for work that was queued later."""
        if not self.is_deferred:
            return self._values
        self._copied.synchronize()
        for position, number in zip(self._on_gpu, self._copy.tolist(), strict=True):
            self._values[position] = number
        return to_numbers(self._values)


def _checked(name: str, situation: str, fix: str) -> torch.device:
    """Runs a kernel there, since torch may list a GPU for which it has no code."""
    try:
        result = torch.ones(1, device=name) + 1
        result.item()
    except Exception as error:  # a build without CUDA raises an AssertionError
        reason = _in_one_line(error)
        raise DeviceError(f"{situation}, but torch {torch.__version__} cannot use it: {reason}. {fix}") from error
    return result.device


def _in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:500].rstrip(".")
