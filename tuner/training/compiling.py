"""`loop.compile`, whose graphs serve all of a worker's trials that build the same model."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.nn.functional import dropout

from tuner.spec.settings.blocks import Loop

MAX_KEPT_TRACES = 128  # beyond which a trial that adds more is followed by a fresh start, to free their memory
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class _Kept:
    """What Dynamo holds in this process since its last reset. It keeps compiled graphs with their code object."""

    def __init__(self) -> None:
        self.codes: dict[tuple[str, int], CodeType] = {}
        self.traces = 0

    def drop(self) -> None:
        torch.compiler.reset()
        self.codes.clear()
        self.traces = 0


_kept = _Kept()


def compile_mode(loop: Loop) -> str | None:
    """Returns the `mode` for `torch.compile`.

    A CUDA graph's next run overwrites the gradients that it has left, so they cannot be accumulated. With
    `loop.accumulate`, the same mode without CUDA graphs is used. So it is with `loop.graph`, as graphs do not nest.
    """
    if not isinstance(loop.compile, str):
        return None
    if loop.accumulate > 1 or loop.graph:
        return _WITHOUT_CUDA_GRAPHS.get(loop.compile, loop.compile)
    return loop.compile


class ModuleCompiler:
    """Compiles one trial's modules.

    Args:
        loop: The trial's settings.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._turns: Counter[str] = Counter()  # by the module's structure

    def compile_in_place(self, module: nn.Module) -> None:
        """Does what `Module.compile` does, so that names stay. That method skips torch's own, like Sequential."""

        def call(*arguments: Any, **options: Any) -> Any:
            return module._call_impl(*arguments, **options)

        # Dynamo keeps only eight versions of one code object, so each of a trial's modules gets its own. Its
        # counterpart in a later trial gets the same one, and Dynamo's guards decide whether the graphs still hold.
        structure = re.sub(r"(?<=Dropout\(p=)[^,]*", "", repr(module))
        self._turns[structure] += 1
        own_code = call.__code__.replace(co_name=f"call_{type(module).__name__}_{len(_kept.codes)}")
        call.__code__ = _kept.codes.setdefault((structure, self._turns[structure]), own_code)
        module._compiled_call_impl = torch.compile(call, mode=compile_mode(self._loop))


@contextmanager
def compiled_graphs_for(loop: Loop) -> Iterator[None]:
    """Runs a trial with the graphs that earlier ones have compiled, and then drops those that cannot be shared."""
    shares = _can_share_graphs(loop)
    if loop.compile and not shares and _kept.traces:
        _kept.drop()
    traces_before, refusals_before = _counts()
    try:
        with (
            _dynamo_settings() if shares or _kept.traces else nullcontext(),
            _dropout_at_any_rate() if shares else nullcontext(),
        ):
            yield
    finally:
        traces, refusals = _counts()
        if traces != traces_before or refusals != refusals_before:
            # Dynamo never again compiles a function that has once had too many versions.
            if shares and refusals == refusals_before and _kept.traces < MAX_KEPT_TRACES:
                _kept.traces += max(0, traces - traces_before)
            else:
                _kept.drop()


def _can_share_graphs(loop: Loop) -> bool:
    # After another trial's batch size, Dynamo compiles for any size, and such kernels may round differently.
    if not loop.compile or loop.kernels == "deterministic":
        return False
    # Inductor's CUDA graphs hold the addresses of one model's weights, and a pool of memory.
    return compile_mode(loop) not in _WITHOUT_CUDA_GRAPHS or not torch.cuda.is_available()


def _dynamo_settings() -> AbstractContextManager[Any]:
    """Gives a trial as many versions of a function as it would have alone, and no graph that lacks its hooks."""
    from torch._dynamo import config

    settings: AbstractContextManager[Any] = config.patch(
        cache_size_limit=config.cache_size_limit + _kept.traces,
        accumulated_cache_size_limit=config.accumulated_cache_size_limit + _kept.traces,
        skip_nnmodule_hook_guards=False,
    )
    return settings


@contextmanager
def _dropout_at_any_rate() -> Iterator[None]:
    """Lets Dynamo make the rate of `nn.Dropout` an input of the graph, which it does once it has seen two rates."""
    own = nn.Dropout.forward
    nn.Dropout.forward = _dropout  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Dropout.forward = own  # type: ignore[method-assign]


def _dropout(self: nn.Dropout, input: torch.Tensor) -> torch.Tensor:
    """torch's operator takes its rate as a constant. When compiled, this is the arithmetic that it stands for."""
    if torch.compiler.is_compiling():
        if not self.training:
            return input
        if 0 < self.p < 1 and not self.inplace and not input.is_nested:
            return input * (torch.rand_like(input, dtype=torch.float32) > self.p) / (1 - self.p)
    return dropout(input, self.p, self.training, self.inplace)


def _counts() -> tuple[int, int]:
    """Returns how often Dynamo has traced in this process, and how often it has met its limit. No count is public."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    # The first leaves out `fullgraph=True`, and the second a function without a tensor operation.
    traces = counters.get("frames", {}).get("total", 0) + counters.get("stats", {}).get("unique_graphs", 0)
    refusals = sum(count for reason, count in counters.get("unimplemented", {}).items() if "limit" in reason)
    return traces, refusals
