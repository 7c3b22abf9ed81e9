"""Recognises the weights that a script gives `torch.save`, so that a model which it has restored finds its own score.

Weights are sampled only inside calls that the script makes itself: `eval`, `state_dict` and `load_state_dict`.
"""

from __future__ import annotations

import functools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from tuner_connection import SAVED_WEIGHTS, Allowance, connection

from .wrapping import call_after, wrap

SAMPLES = 16  # parameters of a model, and values of each
MAX_STATES = 10_000  # of one model, since a moving average may ask for its weights at every step

# By the shapes of a model's sampled parameters, and then by their hashes: when and how they were first seen.
_states: dict[tuple[Any, ...], dict[frozenset[int], dict[str, float]]] = defaultdict(dict)
_allowance = Allowance()


def _may_read_tensors() -> bool:
    """Reading a value would spoil a trace or a CUDA graph, and a shard of the weights may wait for other ranks."""
    torch = sys.modules["torch"]
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if is_traced or "torch_xla" in sys.modules or torch.distributed.is_initialized():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _spread(items: Any) -> Any:
    return items[:: len(items) // SAMPLES + 1]


def _hash(tensor: Any) -> int:
    """Returns a hash of some of a tensor's values, which is the same on every device."""
    return hash(tuple(_spread(tensor.detach().reshape(-1)).tolist()))


def _note(method: str, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    # Any failure, as with a lazy module or an old torch, only leaves the weights unknown.
    with suppress(Exception):
        is_submodule = "destination" in kwargs
        if not is_submodule and _may_read_tensors() and _allowance.is_left:
            with _allowance:
                sighting = {"seen_at": time.time(), "is_evaluated": method == "eval"}
                weights = _spread([weight for weight in model.parameters() if weight.requires_grad])
                states = _states[tuple(weight.shape for weight in weights)]
                if len(states) < MAX_STATES:
                    states.setdefault(frozenset(map(_hash, weights)), sighting)
    return original(model, *args, **kwargs)


def _tensors_in(saved: Any) -> Iterator[Any]:
    torch = sys.modules["torch"]
    if isinstance(saved, torch.nn.Module):
        yield from saved.parameters()
    elif isinstance(saved, torch.Tensor):
        yield saved
    elif isinstance(saved, dict):
        for value in saved.values():
            yield from _tensors_in(value)


def _hear_save(obj: Any, *_: Any, **__: Any) -> None:
    with suppress(Exception):
        trained = [states for states in _states.values() if len(states) > 1]
        worker = connection() if trained and _may_read_tensors() else None
        if worker:
            saved = set(map(_hash, _tensors_in(obj)))
            found = [sighting for states in trained for hashes, sighting in states.items() if hashes <= saved]
            latest = max(found, key=lambda sighting: sighting["seen_at"], default=None)
            if latest:
                worker.send(source=SAVED_WEIGHTS, metrics=latest, given_at=time.time())


def hook_module(module: Any) -> None:
    """Notes each state in which a model is evaluated, copied or replaced."""
    for method in ("eval", "state_dict", "load_state_dict"):
        wrap(module.Module, method, functools.partial(_note, method))


def hook_save(module: Any) -> None:
    """Tells the worker when the weights that are saved were first seen."""
    call_after(module, "save", _hear_save)
