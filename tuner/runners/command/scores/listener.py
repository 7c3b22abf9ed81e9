"""Reads all that a command prints and logs, and hands the values of the objective to a chooser."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tuner.core.steps import epoch_name, step_name
from tuner.core.tradeoffs import Tradeoffs
from tuner.planning.attempts import Attempt
from tuner.record.values import flattened
from tuner.runners.command.execution import OTHER_RANKS, Output
from tuner.runners.command.inbox import Message
from tuner.runners.command.scores.chooser import Chooser
from tuner.runners.command.scores.joining import MAX_METRICS
from tuner.runners.command.scores.labels import index_in, phase_of, stable_words
from tuner.runners.command.scores.printed.stream import PrintedStream, Transcript
from tuner.runners.command.scores.readings import INDEX, SHOWN_VALUES, Kind, Others, Phase, Reading
from tuner.runners.command.startup.tuner_connection import HYDRA_MAIN, LIGHTNING
from tuner.spec.settings.blocks import Objective

FLOAT32_PRECISION = 1e-6  # relative, since some loggers keep no more
_INDEXED = re.compile(r"\b(?:run|fit|fold|seed|rank) \d+")


def _kind_of(message: Message) -> Kind:
    if message.is_part:
        return Kind.PART
    is_outside_fit = message.source == LIGHTNING and message.context.endswith(("validate", "test"))
    return Kind.BEST if is_outside_fit else Kind.PLAIN


def _logged_reading(message: Message, metric: str, step: str | None = None) -> Reading | Others:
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
    shown = {metric: metrics[metric]} | dict(list(metrics.items())[:SHOWN_VALUES])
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


def _words_of_config(attempt: Attempt) -> set[str]:
    """Returns the words that a script may print because of this trial's values, such as `adam`."""
    texts = [value for value in flattened(attempt.params).values() if isinstance(value, str)]
    return {word for word in stable_words(" ".join(texts)) if phase_of([word]) is Phase.UNLABELLED}


class Listener:
    """Listens to one attempt's command.

    Attributes:
        chooser: Has the series so far.
        transcript: Has the ends of the output.
    """

    def __init__(self, objective: Objective, attempt: Attempt) -> None:
        required = list(Tradeoffs.of(objective.model_dump()).metrics)
        if objective.step:
            required.append(objective.step)
        ignored = _words_of_config(attempt)
        self._objective = objective
        self._is_returned = objective.series == HYDRA_MAIN
        self._streams: dict[str, PrintedStream] = defaultdict(
            lambda: PrintedStream(objective.metric, objective.pattern, required, ignored)
        )
        self._logged_names: dict[str, None] = {}
        self.chooser = Chooser(objective.metric, required, objective.series, attempt.series)
        self.transcript = Transcript()

    @property
    def names(self) -> list[str]:
        """The names of some of the numbers that the command has given."""
        if self._is_returned:
            return list(self._logged_names)
        return list(dict.fromkeys([*self._logged_names, *self.transcript.names()]))

    def on_output(self, output: Output) -> None:
        """Takes a piece of output."""
        self.transcript.add(output.data)
        if not self._is_returned:
            self._add(output.stream, self._streams[output.stream].feed(output.data))

    def on_message(self, message: Message) -> None:
        """Takes what a library or a log file has given."""
        if self._objective.pattern:  # it says that the score is printed
            return
        if (message.source == HYDRA_MAIN) != self._is_returned:  # a returned value counts only if asked for, and alone
            return
        if message.metrics is None:
            self.chooser.announced.add(message.source)
            return
        if len(self._logged_names) < MAX_METRICS:
            self._logged_names |= dict.fromkeys(message.metrics)
        self.chooser.add(_logged_reading(message, self._objective.metric, self._objective.step))

    def finish(self) -> None:
        """Takes the lines and the bars that the command has left unfinished."""
        for name, stream in self._streams.items():
            self._add(name, stream.finish())

    def _add(self, stream_name: str, items: Iterable[Reading | Others]) -> None:
        for item in items:
            if stream_name != OTHER_RANKS:
                self.chooser.add(item)
            elif isinstance(item, Reading):
                self.chooser.add(
                    replace(item, words=(OTHER_RANKS, *item.words), kind=Kind.PART, phase=Phase.UNLABELLED)
                )
