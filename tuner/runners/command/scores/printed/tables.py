"""Reads the objective from printed tables, in which it names a column or a row."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from tuner.core.steps import step_name
from tuner.runners.command.scores.labels import index_in, kind_of, phase_of, stable_words, words_of_name
from tuner.runners.command.scores.printed.fields import MAX_OTHER_METRICS, Number, number_in_cell
from tuner.runners.command.scores.readings import INDEX, PRINTED, Phase, Reading

_BORDER = re.compile(r"[|│┃║]")
# From the plainest way of setting cells apart to the weakest.
_RULED = re.compile(r"[^|│┃║]+")
_DELIMITED = re.compile(r"[^,;]+")
_SPACED = re.compile(r"\S+(?: \S+)*")
_WORDS = re.compile(r"\S+")
_BAR_AFTER_HEADER = re.compile(r":?\s+\d+%\s*[|━─].*")


class _Cell(NamedTuple):
    text: str
    start: int
    end: int

    @property
    def is_numeric(self) -> bool:
        """Whether it is a number, or looks like one, as a duration does."""
        return bool(re.fullmatch(r"[-+]?\.?\d\S*(?: \w{1,4})?", self.text)) or number_in_cell(self.text) is not None


def _cells(line: str, layout: re.Pattern[str]) -> list[_Cell]:
    if layout is _RULED:
        line = line.strip()
    return [_Cell(found[0].strip(), *found.span()) for found in layout.finditer(line)]


def _reading(
    metric: str, number: Number, labels: str, metrics: dict[str, float], sample: str, *, index: str = ""
) -> Reading:
    words = stable_words(labels)
    phase = Phase.VALIDATION
    if phase_of([metric]) is Phase.UNLABELLED:
        phase = phase_of(words)
    return Reading(
        PRINTED,
        ("table", *words, *words_of_name(metric)),
        dict(list(metrics.items())[:MAX_OTHER_METRICS]) | {metric: number.value},
        " ".join(sample.split()),
        phase,
        kind_of(words),
        tolerance=number.tolerance,
        ambiguous=number.ambiguous,
        splits={INDEX: index or index_in(labels)},
    )


class Columns:
    """Reads the rows under a header that names the metric. The header may be printed once, or again and again."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._header: list[_Cell] = []
        self._layout = _SPACED

    @property
    def is_open(self) -> bool:
        """Whether any line may be a row."""
        return bool(self._header)

    def read(self, line: str) -> list[Reading]:
        """Returns the reading of a row."""
        if self._metric in line and self._take_header(_BAR_AFTER_HEADER.sub("", line)):
            return []
        if not self._header or self._metric in line.split():
            return []
        row = self._row(line)
        number = number_in_cell(row.get(self._metric, ""))
        if number is None:
            return []
        metrics = {name: found.value for name, text in row.items() if (found := number_in_cell(text))}
        texts = [(name, text) for name, text in row.items() if not text[:1].isdigit() and name not in metrics]
        # A mark that follows the score, such as `saved`, is on some rows only.
        before = list(row)[: list(row).index(self._metric)]
        labels = [text for name, text in texts if name in before or phase_of([text]) is not Phase.UNLABELLED]
        index = index_in(" ".join(f"{name} {text}" for name, text in row.items()))
        sample = " | ".join(f"{name} {text}" for name, text in row.items())
        reading = _reading(self._metric, number, " ".join(labels), metrics, sample, index=index)
        # Two tables with the metric are two series.
        return [replace(reading, words=(*reading.words, "under", *stable_words(" ".join(row))))]

    def _take_header(self, line: str) -> bool:
        for layout in (_RULED, _DELIMITED, _SPACED, _WORDS):
            cells = _cells(line, layout)
            if len(cells) > 1 and any(cell.text == self._metric for cell in cells):
                if any(cell.is_numeric for cell in cells):
                    return False
                self._header = cells
                self._layout = layout
                return True
        return False

    def _row(self, line: str) -> dict[str, str]:
        """Returns a line's cells by the names of their columns, or nothing if it is not a row."""
        header = self._header
        for layout in (_SPACED, _WORDS) if self._layout is _SPACED else (self._layout,):
            cells = _cells(line, layout)
            if len(cells) == len(header) and self._is_row(cells, layout):
                return {title.text: cell.text for title, cell in zip(header, cells, strict=True)}
        cells = _cells(line, _SPACED)
        if self._layout is not _SPACED or len(cells) < 2 or not self._is_row(cells, _SPACED):
            return {}
        # A cell is empty, or a mark follows the row. Each cell then belongs to the title that it stands under.
        row = {title.text: "" for title in header}
        for cell in cells:
            above = [title for title in header if title.start < cell.end and cell.start < title.end]
            if len(above) == 1:
                row[above[0].text] = cell.text
        return row

    def _is_row(self, cells: list[_Cell], layout: re.Pattern[str]) -> bool:
        """A sentence can have as many words as the header has, so the weaker the layout, the more must be numbers."""
        numbers = sum(cell.is_numeric for cell in cells)
        if layout is _WORDS:
            return numbers == len(cells) or (numbers >= len(cells) - 1 and numbers > 2)
        return layout is _RULED or 2 * numbers >= len(cells)


class Rows:
    """Reads tables in which each row is a name and its values. A row that ends in a slash opens a section."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._titles: list[str] = []
        self._section = ""
        self._steps: dict[str, list[Number]] = {}  # of a table that has a column for each epoch
        self._metrics: dict[str, float] = {}
        self._waiting: list[Reading] = []  # for the rows below, among which the step may be

    @property
    def is_open(self) -> bool:
        """Whether a reading waits for the end of its table."""
        return bool(self._waiting)

    def read(self, line: str) -> tuple[bool, list[Reading]]:
        """Returns whether the line is a row with numbers, and the readings of a table that has just ended."""
        is_ruled = bool(_BORDER.search(line))
        cells = [cell.text for cell in _cells(line, _RULED if is_ruled else _SPACED)]
        if not is_ruled and cells and cells[0].endswith((":", "=")):
            cells = []  # a field, with its value aligned
        numbers = [number_in_cell(cell) for cell in cells[1:] if cell]
        if len(cells) < 2 or number_in_cell(cells[0]) or re.search(r"[=:]|\s\d", cells[0]):
            return False, self._end_table(line)
        if not numbers:
            self._section = cells[0] if cells[0].endswith("/") else ""
            return False, []
        values = [number for number in numbers if number]
        if not values:
            self._titles = cells
        if len(values) < len(numbers):
            return False, []
        self._read_row(cells[0], values, line)
        return True, [] if is_ruled else self.finish()

    def finish(self) -> list[Reading]:
        """Returns the readings that were waiting, with the other numbers of their table."""
        readings = [replace(reading, metrics=self._metrics | reading.metrics) for reading in self._waiting]
        self._waiting = []
        if readings:
            self._metrics = {}
        return readings

    def _end_table(self, line: str) -> list[Reading]:
        readings = self.finish()
        self._section = ""
        if any(character.isalnum() for character in line):  # more than a rule between two rows
            self._metrics = {}
            self._titles = []
            self._steps = {}
        return readings

    def _read_row(self, name: str, values: list[Number], line: str) -> None:
        if self._metric not in (name, self._section + name):
            if len(values) == 1 and len(self._metrics) < MAX_OTHER_METRICS:
                self._metrics[self._section + name] = values[0].value
            elif step_name({name: 0.0}):
                self._steps = {name: values}
            return
        section = "" if self._metric != name else self._section
        step, steps = next(iter(self._steps.items()), ("", []))
        titles = self._titles[-len(values) :]
        for column, number in enumerate(values):
            labels = section
            metrics = {}
            if len(steps) == len(values):
                metrics = {step: steps[column].value}
            elif len(values) > 1:
                labels += f" {titles[column] if len(titles) == len(values) else ''}"
            reading = _reading(self._metric, number, labels, metrics, f"{section} {line}")
            if len(values) > 1 and not metrics:
                reading = replace(reading, words=(*reading.words, "column", str(column + 1)))
            self._waiting.append(reading)
