"""Reads all that a command prints and logs, and hands the values of the objective to a chooser."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tuner.core.tradeoffs import Tradeoffs
from tuner.planning.attempts import Attempt
from tuner.record.values import flattened
from tuner.runners.command.execution import OTHER_RANKS, Output
from tuner.runners.command.inbox import Message
from tuner.runners.command.scores.chooser import Chooser
from tuner.runners.command.scores.joining import MAX_METRICS
from tuner.runners.command.scores.labels import phase_of, stable_words
from tuner.runners.command.scores.logged import logged_reading
from tuner.runners.command.scores.printed import PrintedStream
from tuner.runners.command.scores.readings import Kind, Others, Phase, Reading
from tuner.runners.command.transcript import Transcript
from tuner.spec.settings.blocks import Objective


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
        self._streams: dict[str, PrintedStream] = defaultdict(
            lambda: PrintedStream(objective.metric, objective.pattern, required, ignored)
        )
        self._logged_names: dict[str, None] = {}
        self.chooser = Chooser(objective.metric, required, objective.series, attempt.series)
        self.transcript = Transcript()

    @property
    def names(self) -> list[str]:
        """The names of some of the numbers that the command has given."""
        return list(dict.fromkeys([*self._logged_names, *self.transcript.names()]))

    def on_output(self, output: Output) -> None:
        """Takes a piece of output."""
        self.transcript.add(output.data)
        self._add(output.stream, self._streams[output.stream].feed(output.data))

    def on_message(self, message: Message) -> None:
        """Takes what a library or a log file has given."""
        if self._objective.pattern:  # it says that the score is printed
            return
        if message.metrics is None:
            self.chooser.announced.add(message.source)
            return
        if len(self._logged_names) < MAX_METRICS:
            self._logged_names |= dict.fromkeys(message.metrics)
        self.chooser.add(logged_reading(message, self._objective.metric, self._objective.step))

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
