"""Turns what a command logs, through a library or into a file, into readings."""

from __future__ import annotations

import re
import time

from tuner.core.steps import epoch_name, step_name
from tuner.runners.command.inbox import Message
from tuner.runners.command.scores.labels import index_in, phase_of, stable_words
from tuner.runners.command.scores.readings import INDEX, Kind, Others, Phase, Reading
from tuner.runners.command.startup.tuner_connection import LIGHTNING

FLOAT32_PRECISION = 1e-6  # relative, since some loggers keep no more
SHOWN_METRICS = 4
_INDEXED = re.compile(r"\b(?:run|fit|fold|seed|rank) \d+")


def _kind_of(message: Message) -> Kind:
    if message.is_part:
        return Kind.PART
    is_outside_fit = message.source == LIGHTNING and message.context.endswith(("validate", "test"))
    return Kind.BEST if is_outside_fit else Kind.PLAIN


def logged_reading(message: Message, metric: str, step: str | None = None) -> Reading | Others:
    """Returns a message's value of the objective, or else its other numbers. `step` is `objective.step`."""
    metrics = message.metrics or {}
    if metric not in metrics:
        return Others(message.source, metrics, message.step)

    if step and message.step is not None and step_name([step]) and not epoch_name([step]):
        metrics = {step: message.step} | metrics  # such as `global_step`, which TensorBoard keeps apart from the tags

    words = stable_words(re.sub(r"[/.]", " ", _INDEXED.sub("", message.context)))
    phase = Phase.VALIDATION
    if phase_of([metric]) is Phase.UNLABELLED:
        phase = phase_of(words)
    # Two folders that differ only in a number, such as `version_0` and `version_1`, hold two trainings.
    index = message.context if re.search(r"\d", message.context) else ""
    among_metrics = index_in(" ".join(f"{name} {value:g}" for name, value in metrics.items()))
    shown = {metric: metrics[metric]} | dict(list(metrics.items())[:SHOWN_METRICS])
    sample = ", ".join(f"{name}={value:g}" for name, value in shown.items())
    if message.step is not None:
        sample += f" at step {message.step:g}"
    return Reading(
        message.source,
        tuple(words),
        metrics,
        f"{message.context}: {sample}".removeprefix(": "),
        phase,
        _kind_of(message),
        step=message.step,
        heard_at=message.given_at or time.time(),
        tolerance=abs(metrics[metric]) * FLOAT32_PRECISION,
        splits={INDEX: " ".join(re.findall(r"[\w.-]+", f"{index} {among_metrics}"))},
    )
