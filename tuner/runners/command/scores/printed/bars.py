"""Follows progress bars, and other lines that are drawn again and again, to the end of each pass."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from tuner.runners.command.scores.labels import phase_of, stable_words
from tuner.runners.command.scores.readings import BAR_LENGTH, REDRAWN, Kind, Phase, Reading

MAX_BARS = 100

_PERCENT = re.compile(r"(?<![\w.])(\d{1,3})(?:\.\d+)?% ?[|\[]")
_COUNT = re.compile(r"(?<![\w./])(?P<done>\d{1,12})(?:\s*/\s*(?P<total>\d{1,12})\b|it \[)")
_EPOCH = re.compile(r"\bepochs?\W{0,6}(\d++)(?!%)(?:\s*/\s*\d+(?! ?\[\d\d:))?", re.IGNORECASE)
_COUNTS_EPOCHS = re.compile(r"^\W*epochs?\W*\d+%|[\d?]epochs?/s|s/epoch\]|s/epoch,", re.IGNORECASE)
_STEP = re.compile(r"\b(?:step|iter|iteration|episode)\W{0,3}(\d+)", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(?<![\w.=])(?<!: )(\d{1,12})(?![\d.])")


@dataclass(frozen=True, slots=True)
class _Position:
    """Where a bar stands. A pass ends when `label` changes or `done` goes back."""

    title: tuple[str, ...]
    label: str = ""
    done: int = 0
    total: int | None = None
    is_by_step: bool = False  # it is no bar, but a line that each step overwrites


def _position(line: str) -> _Position:
    epoch = _EPOCH.search(line)
    rest = line[: epoch.start()] + line[epoch.end() :] if epoch else line
    percent = _PERCENT.search(rest)
    count = _COUNT.search(rest)
    progress = percent or count
    if progress is None:
        title = tuple(stable_words(line)[:1])
        if counter := epoch or _STEP.search(line):
            return _Position(title, counter[1], is_by_step=not epoch)
        if counter := _WHOLE_NUMBER.search(line):  # a batch's, most likely
            return _Position(title, done=int(counter[1]))
        return _Position(title, line)  # nothing counts up, so each new text is a result
    title = tuple(stable_words(rest[: progress.start()])[:1])
    label = epoch[1] if epoch else ""
    if count is None:
        return _Position(title, label, int(progress[1]), 100)
    if _COUNTS_EPOCHS.search(line):
        label = count["done"]
    return _Position(title, label, int(count["done"]), int(count["total"]) if count["total"] else None)


@dataclass(slots=True)
class _Bar:
    """One bar's pass so far.

    Attributes:
        pending: The readings of its last drawing that had any.
        counted: The values at the end of its last pass, which the next may show until it has its own.
        is_fresh: Whether it has been drawn without those in this pass.
    """

    position: _Position
    pending: list[Reading] = field(default_factory=list)
    counted: list[float] = field(default_factory=list)
    is_fresh: bool = True
    passes: int = 0


class Bars:
    """The bars of one stream. A bar shows running values, so each pass counts once, as it was last drawn."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._bars: dict[tuple[str, ...], _Bar] = {}  # by title
        self._lengths: list[int | None] = []

    @property
    def is_open(self) -> bool:
        """Whether any bar has shown the metric, so that drawings without it matter too."""
        return bool(self._bars)

    def draw(self, line: str, readings: list[Reading], *, is_final: bool) -> list[Reading]:
        """Takes a drawing with its readings, and returns those of the passes that have ended."""
        if not line.strip():
            return self.finish(only_complete=True) if is_final else []
        position = _position(line)
        bar = self._bars.get(position.title)
        if bar is None:
            if not readings or len(self._bars) == MAX_BARS:
                return []
            bar = self._bars[position.title] = _Bar(position)

        ended = []
        if position.is_by_step:
            # The lines that are left standing, such as every hundredth, are a series of their own.
            ended = readings if is_final else []
            readings = [replace(reading, words=(REDRAWN, *reading.words)) for reading in readings]
        before = bar.position
        if (position.label, position.total) != (before.label, before.total) or position.done < before.done:
            ended = ended + self._end_pass(bar)
        ended = ended + self._at_each_step(bar, position, readings)
        bar.position = position
        bar.pending = readings or bar.pending
        bar.is_fresh |= self._values(readings) != bar.counted
        # A message from elsewhere can break a bar's line in the middle of its pass.
        if is_final and _is_complete(position):
            ended = ended + self._end_pass(bar)
            bar.counted = []  # a new bar starts empty
        return ended

    def finish(self, *, only_complete: bool = False) -> list[Reading]:
        """Returns the readings of the passes that are under way."""
        bars = [bar for bar in self._bars.values() if not only_complete or _is_complete(bar.position)]
        return [reading for bar in bars for reading in self._end_pass(bar)]

    def _at_each_step(self, bar: _Bar, position: _Position, readings: list[Reading]) -> list[Reading]:
        """A bar without a title that shows a validation score, and runs only once, is the loop over the epochs."""
        is_candidate = (
            not position.title
            and not position.label
            and position.total
            and phase_of([self._metric]) is Phase.VALIDATION
        )
        if not is_candidate or bar.passes > 1 or self._values(readings) == self._values(bar.pending):
            return []
        kind = Kind.PART if bar.passes else Kind.BAR
        return [replace(reading, words=(REDRAWN, *reading.words), kind=kind, counters=()) for reading in readings]

    def _values(self, readings: list[Reading]) -> list[float]:
        return [reading.metrics[self._metric] for reading in readings]

    def _end_pass(self, bar: _Bar) -> list[Reading]:
        readings = bar.pending
        is_fresh = bar.is_fresh
        bar.pending = []
        bar.is_fresh = False
        if not readings or not is_fresh:
            return []
        bar.counted = self._values(readings)
        bar.passes += 1
        if bar.position.total not in self._lengths:
            self._lengths.append(bar.position.total)
        # The length itself may depend on the trial's batch size.
        length = f"bar {self._lengths.index(bar.position.total) + 1}"
        return [
            replace(
                reading,
                kind=reading.kind if reading.kind in (Kind.BEST, Kind.SETTING) else Kind.BAR,
                counters=(),
                splits={**reading.splits, BAR_LENGTH: length},
            )
            for reading in readings
        ]


def _is_complete(position: _Position) -> bool:
    return position.total is None or position.done >= position.total
