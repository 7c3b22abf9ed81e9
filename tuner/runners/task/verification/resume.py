"""Checks that a trial restored into a fresh task trains on exactly as the original would have."""

from __future__ import annotations

import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tuner.core.states import Cause
from tuner.runners.failures import outcome_of
from tuner.runners.processes.state import free_memory
from tuner.runners.resume.variables import SAMPLE_SIZE
from tuner.runners.task.verification.findings import (
    PASSED,
    Finding,
    Fingerprint,
    SavedAttributes,
    evaluate_score,
    failure,
    is_exact,
    scores_differ,
    take_fingerprint,
)
from tuner.training.trainer import Trainer

PROBE_STEPS = 3
# Shares of the distance that the weights move in those steps.
EXACT_TOLERANCE = 1e-3
ROUNDING_TOLERANCE = 0.05
NOISE_FACTOR = 5

Samples = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Probe:
    """What a few steps off the record did to a task."""

    before: Samples
    after: Samples
    score: float
    digests: Fingerprint

    def distance(self, other: Probe) -> float:
        """Returns how far apart the two left a typical tensor, as a share of how far it moved.

        It is the median, since Adam turns the rounding of a gradient near zero into a full step.
        """
        shares = []
        for name, after in self.after.items():
            moved = _gap(after, self.before.get(name))
            apart = _gap(after, other.after.get(name))
            if moved or apart:
                shares.append(apart / max(moved, apart))
        return statistics.median_high(shares) if shares else 0.0


def _gap(tensor: torch.Tensor, other: torch.Tensor | None) -> float:
    if other is None or other.shape != tensor.shape:
        return 0.0
    return float((tensor - other).nan_to_num(0, 0, 0).abs().sum())


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested


def _samples(value: Any, name: str = "") -> Samples:
    if isinstance(value, torch.Tensor) and value.is_floating_point() and _is_strided(value):
        flat = value.detach().reshape(-1)
        return {name: flat[:: 1 + len(flat) // SAMPLE_SIZE].to("cpu", copy=True).double()}
    samples: Samples = {}
    if isinstance(value, dict):
        for key, item in value.items():
            samples |= _samples(item, f"{name}.{key}")
    return samples


def probe(trainer: Trainer) -> Probe:
    """Trains a few steps with the clock stopped, and evaluates."""
    before = _samples(trainer.weights())
    for _ in range(PROBE_STEPS):
        if trainer.progress.fraction < 1:
            trainer.train_step(lambda seconds: 0.0)
    after = _samples(trainer.weights())
    score = evaluate_score(trainer)
    return Probe(before, after, score, take_fingerprint(trainer.task))


@contextmanager
def files_put_back(folder: Path | None) -> Iterator[None]:
    """Undoes whatever the block writes to `trial.folder`."""
    if folder is None:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="tuner-check-") as backup:
        shutil.copytree(folder, backup, symlinks=True, dirs_exist_ok=True)
        try:
            yield
        finally:
            shutil.rmtree(folder)
            shutil.copytree(backup, folder, symlinks=True)


def check_resume(original: Probe, saved: SavedAttributes, trainer: Trainer, restore: Callable[[], object]) -> Finding:
    """Compares a restored task with the original, and returns the result.

    Args:
        original: How the original task went on from its checkpoint.
        saved: The fingerprint in that checkpoint.
        trainer: A fresh trainer, which is not set up yet.
        restore: Loads the checkpoint into that trainer.
    """
    free_memory()
    trainer.set_up(will_load=True)
    suspects: list[str] = []
    try:
        restore()
        fingerprint = take_fingerprint(trainer.task)
        suspects = trainer.ranks.from_first(lambda: saved.suspects(fingerprint))
        restored = probe(trainer)
    except Exception as error:
        outcome = outcome_of(error)
        if outcome.cause is not Cause.EXCEPTION or trainer.ranks.size > 1:  # the other ranks may be waiting
            raise
        return failure(f"A resumed trial raises {str(outcome.reason)[:200].rstrip('.')}.", suspects, saved)

    # A value that each step or epoch starts afresh has caught up by now.
    behind = trainer.ranks.from_first(
        lambda: [name for name in suspects if restored.digests.get(name) != original.digests.get(name)]
    )

    distance = trainer.ranks.from_first(lambda: original.distance(restored))
    if distance > (EXACT_TOLERANCE if is_exact(trainer) else ROUNDING_TOLERANCE):
        # A second restore would not reset what the first has lost, which would pass for noise.
        if not set(behind).intersection(saved.changed) and distance < NOISE_FACTOR * _noise(trainer, restore, restored):
            return PASSED
        symptom = f"A resumed trial has other weights after {PROBE_STEPS} steps than one that was not paused."
        return failure(symptom, behind or suspects, saved)

    if scores_differ(trainer, original.score, restored.score, has_suspects=bool(behind)):
        symptom = f"A resumed trial scores {restored.score:.6g}, and one that was not paused {original.score:.6g}."
        return failure(symptom, behind or suspects, saved)
    return PASSED


def _noise(trainer: Trainer, restore: Callable[[], object], first: Probe) -> float:
    """Returns how far apart two runs from the same checkpoint end, as they do with nondeterministic kernels."""
    restore()
    second = probe(trainer)
    return trainer.ranks.from_first(lambda: first.distance(second))
