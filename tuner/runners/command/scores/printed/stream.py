"""Turns a program's output into readings, and keeps its two ends for error messages, in constant memory."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tuner.core.steps import step_name
from tuner.runners.command.scores.printed.bars import Bars
from tuner.runners.command.scores.printed.fields import metrics_in
from tuner.runners.command.scores.printed.headings import Headings
from tuner.runners.command.scores.printed.lines import LineReader
from tuner.runners.command.scores.printed.tables import Columns, Rows
from tuner.runners.command.scores.printed.terminal import Line, Terminal, lines_of, plain_text
from tuner.runners.command.scores.readings import MAX_SHOWN_LINE, PRINTED, Kind, Others, Phase, Reading
from tuner.secrets.placeholders import PLACEHOLDER
from tuner.secrets.redaction import redact

# Output without any of these, or the name of a metric, holds neither a heading nor a table's section.
_CUES = (b"train", b"val", b"test", b"dev", b"epoch", b"fold", b"seed", b"run", b"split", b"repeat", b"/ ", b"sanity")
KEPT_BYTES = 1 << 16  # at each end
KEPT_LINES = 200  # in which the cause of a failure is looked for


class PrintedStream:
    """Reads the objective from output that arrives in arbitrary pieces: from lines, tables and progress bars.

    Args:
        metric: The objective's name.
        pattern: A regular expression that finds its value, in place of its name.
        others: The names of metrics that are wanted even from lines without the objective.
        ignored_words: Words that differ between trials, such as the names of their optimizers.

    Example:
        >>> [reading.metrics for reading in PrintedStream("val_loss").feed(b"loss=0.5 val_loss=0.3\\n")]
        [{'loss': 0.5, 'val_loss': 0.3}]
    """

    def __init__(
        self, metric: str, pattern: str | None = None, others: Sequence[str] = (), ignored_words: Collection[str] = ()
    ) -> None:
        self._metric = metric
        self._has_pattern = pattern is not None
        self._ignored_words = ignored_words
        self._others = {name: LineReader(name) for name in others if name != metric}
        # Colours or JSON's nesting may come between the words of a name.
        self._cues = [*_CUES, *(re.split(rb"\W+", name.lower().encode())[-1] for name in (metric, *others))]
        self._terminal = Terminal()
        self._lines = LineReader(metric, pattern)
        self._columns = Columns(metric)
        self._rows = Rows(metric)
        self._bars = Bars(metric)
        self._headings = Headings()
        self._last_meter: Reading | None = None  # if the line before was one

    def feed(self, data: bytes) -> Iterator[Reading | Others]:
        """Yields what these bytes complete, in order."""
        drawings = self._terminal.take(data)
        if not self._may_matter(drawings):
            return
        for drawn in lines_of(drawings):
            # Its words go on record as the name of a series. Those of a placeholder could pass for a label.
            line = drawn._replace(text=PLACEHOLDER.sub("<secret>", redact(drawn.text)))
            yield from map(self._without_ignored_words, self._read(line))
            if metrics := self._others_in(line.text):
                yield Others(PRINTED, metrics)

    def finish(self) -> Iterator[Reading | Others]:
        """Yields what the program has left unfinished."""
        yield from self.feed(b"\n")
        yield from map(self._without_ignored_words, [*self._rows.finish(), *self._bars.finish()])

    def _may_matter(self, drawings: bytes) -> bool:
        """Returns False for output that can be passed over, which is far quicker than reading it."""
        if self._has_pattern or self._columns.is_open or self._rows.is_open or self._bars.is_open:
            return True
        lowered = drawings.lower()
        return (b"|" in drawings and b"\n" in drawings) or any(cue in lowered for cue in self._cues)

    def _read(self, line: Line) -> list[Reading]:
        is_row = False
        in_tables: list[Reading] = []
        if not self._has_pattern:
            is_row, in_tables = self._rows.read(line.text)
            in_tables = [self._headings.applied_to(reading) for reading in in_tables]
        readings = [] if self._has_pattern else self._columns.read(line.text)
        if not readings and not is_row:
            readings = self._lines.read(line.text, follows_meter=self._last_meter is not None)
        if not readings and not is_row:
            self._headings.read(line)

        meter = self._last_meter
        readings = [reading for reading in readings if not _is_placeholder(reading, self._metric)]
        is_meter = any(reading.kind is Kind.BAR for reading in readings)
        self._last_meter = readings[0] if is_meter else None
        if meter and readings and not is_meter:  # the line that sums a pass up
            readings = [_in_phase_of(meter, reading) for reading in readings]
        readings = [self._headings.applied_to(reading) for reading in readings]
        if line.is_redrawn or is_meter:
            self._headings.renew()
            return in_tables + self._bars.draw(line.text, readings, is_final=line.is_final)
        return in_tables + readings

    def _others_in(self, line: str) -> dict[str, float]:
        metrics = {}
        for name, reader in self._others.items():
            for reading in reader.read(line) if name.split()[-1] in line else ():
                if reading.phase is not Phase.TRAINING and reading.kind not in (Kind.BEST, Kind.SETTING):
                    metrics[name] = reading.metrics[name]
        return metrics

    def _without_ignored_words(self, reading: Reading) -> Reading:
        return replace(reading, words=tuple(word for word in reading.words if word not in self._ignored_words))


def _is_placeholder(reading: Reading, metric: str) -> bool:
    """Returns whether a value is from before training by its own account: at epoch -1, or infinite at epoch 0."""
    start = min(reading.position, default=1)
    return start < 0 or (not any(reading.position) and start == 0 and math.isinf(reading.metrics[metric]))


def _in_phase_of(meter: Reading, reading: Reading) -> Reading:
    if reading.phase is not Phase.UNLABELLED or step_name(reading.metrics):
        return reading
    return replace(reading, phase=meter.phase)


class Transcript:
    """The two ends of all that a command has written."""

    def __init__(self) -> None:
        self._start = bytearray()
        self._end = bytearray()

    def add(self, data: bytes) -> None:
        """Takes the next piece of output."""
        self._start += data[: KEPT_BYTES - len(self._start)]
        self._end += data
        del self._end[:-KEPT_BYTES]

    def last_lines(self, count: int = KEPT_LINES) -> list[str]:
        """Returns the end of the output, as a terminal would show it."""
        lines = []
        for line in redact(plain_text(self._end)).split("\n"):
            drawings = [drawing for drawing in re.split(r"[\r\x08]+", line) if drawing.strip()]
            if drawings:
                lines.append(drawings[-1].rstrip()[:MAX_SHOWN_LINE])
        return lines[-count:]

    def names(self) -> list[str]:
        """Returns the names of the numbers near the output's end and start, the latest first."""
        lines = redact(plain_text(self._start + b"\n" + self._end)).splitlines()
        return list(dict.fromkeys(name for line in reversed(lines) for name in metrics_in(line)))
