"""What the checks have in common: comparing values and scores, naming suspects, and wording the result."""

from __future__ import annotations

import inspect
import logging
import math
import statistics
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tuner.core.states import CheckOutcome
from tuner.runners.resume.variables import MAX_NAMED, Variables
from tuner.training.data.loader import Loader
from tuner.training.evaluation.media import as_number
from tuner.training.task import Task
from tuner.training.trainer import Trainer

NOISE_SAMPLES = 8
NOISE_DEVIATIONS = 6
# Shares of the score. Rounding can tip a few examples of an accuracy over, so a difference that no attribute
# explains has to be larger.
EXACT_TOLERANCE = 1e-4
UNEXPLAINED_TOLERANCE = 0.02

Fingerprint = dict[str, int]  # a digest of each value, by the name that the user would write, like `self.helper.steps`

_IGNORED = (ModuleType, type(annotations), logging.Logger, Optimizer, LRScheduler, nn.Parameter)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_modules"}


def take_fingerprint(task: Task) -> Fingerprint:
    """Digests what the task's attributes and its module's globals lead to, so that a check can name what is lost."""

    def skips(path: str, value: Any) -> bool:
        return isinstance(value, _IGNORED) or value is task or path.rpartition(".")[2] in _MODULE_INTERNALS

    attributes = {
        name: value.dataset if isinstance(value, Loader) else value
        for name, value in vars(task).items()
        if name not in ("trial", "training")
    }
    variables = {
        name: value
        for name, value in getattr(inspect.getmodule(type(task)), "__dict__", {}).items()
        if not (name.startswith("_") or callable(value) or isinstance(value, _IGNORED))
    }
    found = Variables({"self.": attributes, "": variables}, skips).snapshot
    digests = {path: zlib.crc32(ascii(value).encode()) for path, value in found.values.items()} | found.digests
    digests |= {path: zlib.crc32(uuid.uuid4().bytes) for path in found.iterators}  # so that they always differ
    return {path.replace("._modules", ""): digest for path, digest in digests.items()}


def differences(earlier: Fingerprint, now: Fingerprint) -> list[str]:
    """Returns the names whose earlier values are now different or gone."""
    return [name for name, digest in earlier.items() if now.get(name) != digest]


@dataclass(frozen=True)
class Finding:
    """The result of a check."""

    outcome: CheckOutcome
    message: str | None = None
    attributes: list[str] | None = None


PASSED = Finding(CheckOutcome.PASSED)


@dataclass(frozen=True)
class SavedAttributes:
    """The fingerprint that is stored beside saved state."""

    digests: dict[str, int]
    changed: list[str]  # the names whose values training has changed since setup

    @classmethod
    def of(cls, now: Fingerprint, after_setup: Fingerprint) -> SavedAttributes:
        """Notes the task's values now, and which of them differ from what setup made."""
        return cls(now, differences(after_setup, now))

    def suspects(self, restored: Fingerprint) -> list[str]:
        """Returns the names whose values the restored task does not have."""
        return differences(self.digests, restored)


def is_exact(trainer: Trainer) -> bool:
    """Returns whether the same computation rounds in the same way each time."""
    return trainer.device.type == "cpu" and trainer.config.loop.precision == "fp32"


def evaluate_score(trainer: Trainer, seed: int | None = None) -> float:
    """Evaluates the task, and returns rank 0's objective."""
    results = trainer.evaluate(seed)
    score = as_number(results.get(trainer.config.objective.metric))
    return trainer.ranks.from_first(lambda: math.nan if score is None else score)


def scores_differ(trainer: Trainer, expected: float, found: float, *, has_suspects: bool) -> bool:
    """Returns whether two scores differ by more than rounding and a random evaluation can explain."""
    if not math.isfinite(expected):
        return False
    tolerance = EXACT_TOLERANCE if has_suspects and is_exact(trainer) else UNEXPLAINED_TOLERANCE
    if math.isclose(expected, found, rel_tol=tolerance, abs_tol=1e-7):
        return False
    scores = [found, *(evaluate_score(trainer, seed) for seed in range(NOISE_SAMPLES))]
    if not all(map(math.isfinite, scores)):
        return True
    return abs(expected - statistics.fmean(scores)) > NOISE_DEVIATIONS * statistics.stdev(scores)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more


def loss_of(lost: list[str], symptom: str) -> Finding:
    """Returns the result of a check that has failed because these attributes are not saved."""
    cause = (
        f"Training changes {_listed(lost)}, which is not saved. Make it in setup and keep its state in plain "
        "attributes, or give it state_dict and load_state_dict methods."
    )
    return Finding(CheckOutcome.FAILED, f"{symptom} {cause}", lost)


def failure(symptom: str, suspects: list[str], saved: SavedAttributes) -> Finding:
    """Returns the result of a failed check: what was seen, the likely cause, and the fix."""
    if lost := [name for name in suspects if name in saved.changed]:
        return loss_of(lost, symptom)
    if suspects:
        cause = (
            f"setup builds {_listed(suspects)} differently each time. A set of strings has another order in each "
            "process, so write sorted(set(...)); also sort file listings, and seed generators with trial.seed."
        )
    else:
        cause = (
            "No attribute of the task explains it. Look for state in other modules or in files, and keep it in "
            "the task; and make setup repeatable, with sorted(set(...)) in place of set(...)."
        )
    return Finding(CheckOutcome.FAILED, f"{symptom} {cause}", suspects)
