"""Marks in a worker's report the time that its trial has lost to the others on its card."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tuner.core.progress import Progress
from tuner.engine.mailbox import WorkerReport
from tuner.planning.messages import Message, Trained
from tuner.record.events import CheckpointSaved, Measured


def mark_lost_time(report: WorkerReport, earlier: Progress, speed: float) -> None:
    """Gives each position in the report its `lost_seconds`.

    Args:
        report: The report, which is changed in place.
        earlier: The attempt's position at its last report, with the time that it had lost by then.
        speed: The trial's pace since then, as a share of its pace alone.
    """

    def stamp(at: Progress) -> Progress:
        lost = earlier.lost_seconds + (at.seconds - earlier.seconds) * (1 - speed)
        return replace(at, lost_seconds=min(max(0.0, lost), at.seconds))

    report.messages = [_with_lost_time(message, stamp) for message in report.messages]
    if report.outcome and report.outcome.at:
        report.outcome = replace(report.outcome, at=stamp(report.outcome.at))
    if report.at:
        report.at = stamp(report.at)


def _with_lost_time(message: Message, stamp: Callable[[Progress], Progress]) -> Message:
    if isinstance(message, Measured | CheckpointSaved):
        return replace(message, at=stamp(message.at))
    if isinstance(message, Trained) and message.outcome.at:
        return Trained(replace(message.outcome, at=stamp(message.outcome.at)))
    return message
