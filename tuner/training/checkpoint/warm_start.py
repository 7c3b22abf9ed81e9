"""Starting from the weights in a file, or from those of an earlier search's winner."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from tuner.errors import TaskError, suggest
from tuner.storage.uris import is_uri
from tuner.training.checkpoint.tensor_files import load_state
from tuner.training.state.exports import flat_tensors
from tuner.training.state.registry import StateRegistry

logger = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]
MAX_PREFIX_PARTS = 2


class WarmStarter:
    """Loads the tensors that fit into a module, and keeps a report of those that did not.

    Args:
        registry: The task's state.
        read_winner: Returns the weights of the winner of the search at a location.
    """

    def __init__(self, registry: StateRegistry, read_winner: Callable[[str], dict[str, Any]]) -> None:
        self.is_enabled = True
        self.reports: list[dict[str, Any]] = []
        self._registry = registry
        self._read_winner = read_winner

    def load(self, module: nn.Module, source: str) -> None:
        """Loads from a safetensors file, a torch state dict, or the folder of a search."""
        if not self.is_enabled:
            return
        self._registry.discover()
        saved = self._read(source)
        wanted = module.state_dict()
        found = _under_best_prefix(saved, wanted, self._registry.names.get(id(module)))
        fitting = {key: value for key, value in found.items() if key in wanted and wanted[key].shape == value.shape}
        if not fitting:
            first = next(iter(wanted), "")
            raise TaskError(
                f"warm_start: no tensor in {source} has the name and shape of one like {first!r}. "
                f"{suggest(first, saved)}"
            )
        missing = list(module.load_state_dict(fitting, strict=False).missing_keys)
        unexpected = sorted(found.keys() - fitting.keys())
        self.reports.append({"source": source, "missing": missing, "unexpected": unexpected})
        logger.log(
            logging.WARNING if missing or unexpected else logging.INFO,
            "Warm start from %s. Missing keys: %s. Unexpected keys: %s.",
            source,
            ", ".join(missing) or "none",
            ", ".join(unexpected) or "none",
        )

    def _read(self, source: str) -> Tensors:
        file = Path(source).expanduser()
        if is_uri(source) or file.is_dir():
            return flat_tensors(self._read_winner(source)["held"])
        if not file.is_file():
            raise TaskError(f"warm_start: there is no {file.absolute()}. Name a weights file or a run's folder.")
        if file.suffix == ".safetensors":
            return load_file(file)
        state = load_state(file)
        return flat_tensors(state.get("held", state))


def _under(prefix: str, saved: Tensors) -> Tensors:
    if not prefix:
        return saved
    start = f"{prefix}."
    return {key.removeprefix(start): value for key, value in saved.items() if key.startswith(start)}


def _under_best_prefix(saved: Tensors, wanted: Tensors, attribute: str | None) -> Tensors:
    """Returns the part of `saved` with the most wanted keys. The attribute that holds the module breaks a tie."""

    def merit(prefix: str) -> tuple[int, bool]:
        return len(_under(prefix, saved).keys() & wanted.keys()), prefix == attribute

    prefixes = {".".join(key.split(".")[:parts]) for key in saved for parts in range(MAX_PREFIX_PARTS + 1)}
    return _under(max(sorted(prefixes), key=merit, default=""), saved)
