"""The small mutable records that the parts of a trainer share: how far training is, and what has been asked of it."""

from __future__ import annotations

from typing import Any

from tuner.core.progress import Progress
from tuner.spec.settings.amounts import Amount

ALMOST_ONE = 0.999999


class Counters:
    """How much a trial has trained so far.

    Args:
        length: The full length of training.
    """

    def __init__(self, length: Amount) -> None:
        self.length = length
        self.steps = 0
        self.examples = 0
        self.epochs = 0
        self.seconds = 0.0
        self.evaluations = 0
        self.snapshots = 0
        self.batches_drawn = 0  # in the current epoch
        self.batches_per_epoch: int | None = None

    def progress(self) -> Progress:
        """Returns the counters as they are now, with the fraction of the length that they have reached."""
        epochs: float = self.epochs
        if self.batches_drawn and self.batches_per_epoch:
            # A stream's stated length may be too short, and only its real end completes the epoch.
            epochs += min(self.batches_drawn / self.batches_per_epoch, ALMOST_ONE)
        at = Progress(self.steps, self.examples, epochs, self.seconds)
        fraction = 1.0 if self.length.has_passed(at) else self.length.share(at)
        return Progress(self.steps, self.examples, epochs, self.seconds, fraction)

    def rewind_to(self, at: Progress) -> None:
        """Makes the counters show a position that was recorded earlier."""
        self.steps = int(at.steps)
        self.examples = int(at.examples)
        self.epochs = int(at.epochs)
        self.seconds = at.seconds


class Requests:
    """What a task or its schedule has asked for during a step. The trainer acts on it when the step is over."""

    def __init__(self) -> None:
        self.stop_reason: str | None = None
        self.wants_snapshot = False

    def request_snapshot(self) -> None:
        self.wants_snapshot = True


def progress_to_dict(at: Progress) -> dict[str, Any]:
    """Returns a position as a checkpoint holds it."""
    return {
        "steps": at.steps,
        "examples": at.examples,
        "epochs": at.epochs,
        "seconds": at.seconds,
        "progress": at.fraction,
    }


def progress_from_dict(saved: dict[str, Any]) -> Progress:
    """Reads what `progress_to_dict` wrote."""
    return Progress(saved["steps"], saved["examples"], saved["epochs"], saved["seconds"], saved["progress"])
