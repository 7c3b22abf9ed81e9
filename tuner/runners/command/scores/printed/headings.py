"""What the lines above a value have announced: an epoch, a fold or a phase."""

from __future__ import annotations

import re
from dataclasses import replace

from tuner.core.steps import step_name
from tuner.runners.command.scores.labels import index_in, phase_of, stable_words
from tuner.runners.command.scores.printed.terminal import Line
from tuner.runners.command.scores.readings import BEFORE, HEADING, INDEX, LATER, Phase, Reading

MAX_WORDS = 8
MAX_KINDS_OF_LINE = 20
_EPOCH = re.compile(r"\W*epoch\W*(\d{1,12})(?:\s*(?:/|of)\s*\d+)?\W*", re.IGNORECASE)
_TO_AN_END = re.compile(r"(?:^|\b(?:epoch|step|iter|iteration|episode|round))\W*\d+\s*(?:/|of)\s*\d", re.IGNORECASE)
_DECIMAL = re.compile(r"\d\.\d")
_RESULT = re.compile(r"[=:]\s*-?\d*\.\d")
_BEFORE = re.compile(r"sanity|before training|untrained|zero.shot|initial (?:eval|valid|test)", re.IGNORECASE)
_IS_OVER = re.compile(r"\b(?:finished|done|passed|completed?|ended)\b", re.IGNORECASE)
_ABOUT_DATA = re.compile(r"\b(?:samples|examples|size|data|dataset|every|will)\b", re.IGNORECASE)


def _announced_by(words: list[str]) -> Phase:
    """The first label counts, unless the data is named, as in `evaluating on the training set`."""
    phases = [phase for word in words if (phase := phase_of([word])) is not Phase.UNLABELLED]
    if not phases:
        return Phase.UNLABELLED
    return phases[-1] if "on" in words else phases[0]


class Headings:
    """The headings of one stream."""

    def __init__(self) -> None:
        self._epoch: float | None = None
        self._counts_to_an_end = False
        self._index = ""
        self._heading: str = Phase.UNLABELLED
        self._labelled: tuple[str, ...] | None = None  # the words of the first reading under that heading
        self._has_readings = False
        self._line_above = ""
        self._lines_above: dict[str, int] = {}

    def read(self, line: Line) -> None:
        """Takes a line without the objective."""
        text = line.text
        if any(character.isalnum() for character in text):
            self._line_above = text
        if epoch := _EPOCH.fullmatch(text):
            self._epoch = float(epoch[1])
            self._counts_to_an_end |= bool(_TO_AN_END.search(text))
            self._announce(Phase.UNLABELLED)
            return
        if _RESULT.search(text) or (_DECIMAL.search(text) and not line.is_redrawn):
            return
        words = stable_words(text)
        if len(words) > MAX_WORDS:
            return
        if not line.is_redrawn:
            self._index = index_in(text) or self._index

        phase = _announced_by(words)
        if _IS_OVER.search(text):
            if phase is Phase.VALIDATION:  # the label may stand below its value
                self._announce(LATER)
        elif _BEFORE.search(text) and not line.is_redrawn:
            self._announce(BEFORE)
        elif phase is Phase.TRAINING or (
            phase is not Phase.UNLABELLED and ("on" in words or not _ABOUT_DATA.search(text))
        ):
            self._announce(phase)

    def renew(self) -> None:
        """Lets the heading hold for the next reading too, since a bar's drawings are all one value."""
        self._labelled = None

    def applied_to(self, reading: Reading) -> Reading:
        """Returns a reading with what its own line does not say."""
        splits = {**reading.splits, INDEX: reading.splits.get(INDEX) or self._index, HEADING: self._heading_of(reading)}
        self._has_readings = True
        metrics = reading.metrics
        line_above = None
        if step_name(metrics) is None and self._epoch is not None:
            metrics = {"epoch": self._epoch} | metrics
        elif step_name(metrics) is None and reading.phase is Phase.UNLABELLED and not reading.counters:
            line_above = self._number_of_line_above()
        has_an_end = self._counts_to_an_end or bool(_TO_AN_END.search(reading.sample))
        return replace(reading, splits=splits, metrics=metrics, line_above=line_above, counts_to_an_end=has_an_end)

    def _announce(self, heading: str) -> None:
        self._heading = heading
        self._labelled = None

    def _number_of_line_above(self) -> int:
        if len(self._lines_above) < MAX_KINDS_OF_LINE:
            self._lines_above.setdefault(self._line_above, len(self._lines_above))
        return self._lines_above.get(self._line_above, -1)

    def _heading_of(self, reading: Reading) -> str:
        """Nothing marks where an evaluation's lines end, so its heading surely holds only for the first."""
        heading = self._heading
        is_first = self._labelled is None
        self._labelled = self._labelled or reading.words
        if heading == BEFORE:
            return BEFORE if is_first else Phase.UNLABELLED
        if reading.phase is not Phase.UNLABELLED:  # a function that prints `val` may be used for the test set too
            is_test = heading == Phase.TEST and is_first and self._has_readings
            return Phase.TEST if is_test else Phase.UNLABELLED
        if is_first or heading in (Phase.UNLABELLED, Phase.TRAINING):
            return heading
        return LATER if reading.words == self._labelled else Phase.UNLABELLED
