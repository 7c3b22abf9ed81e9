"""Reads a CSV of results, as a spreadsheet, a person or another tuner has saved it."""

from __future__ import annotations

import ast
import csv
import io
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tuner.errors import Fault, InputError, Place
from tuner.record.values import fingerprint
from tuner.spec.files.formats.yaml_format import read_yaml
from tuner.spec.files.reader import read_text
from tuner.spec.files.scalars import is_number, parse_scalar
from tuner.spec.importers.table_columns import Columns, find_columns
from tuner.spec.space.configs import Configs
from tuner.spec.space.distributions import Choice, Distribution

MAX_TITLE_ROWS = 50
DELIMITERS = ",;\t|"
BLANKS = ("", "-", "n/a", "na", "#n/a", "none", "null")
MAPPING_COLUMNS = ("summary", "config")  # W&B's recipe for an export writes a run's dicts into these

_SURE_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d*,\d+([eE][-+]?\d+)? ?%?")  # unlike `1,024`
_REMARK = re.compile(r"#(?![\dA-Z/]+[!?]?$)|(grand )?(total|average)\W*$", re.IGNORECASE)  # but not `#DIV/0!`

Row = tuple[int, list[str]]  # with its line


def _rows(text: str, delimiter: str, file: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(Fault(Place(str(file), reader.line_num), "", f"{error}. Check its quotes.")) from None


def _leaves(name: str, node: ast.expr) -> Iterator[tuple[str, str]]:
    """Yields the dotted name and the text of each value in a dict, which need not be a literal: it may hold `nan`."""
    if not isinstance(node, ast.Dict):
        yield name, str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)
        return
    for key, value in zip(node.keys, node.values, strict=True):
        if isinstance(key, ast.Constant):
            yield from _leaves(f"{name}.{key.value!s}", value)


def _with_mappings_spread(header: Row, rows: Iterator[Row], file: Path) -> Iterator[Row]:
    """Yields the table with a column for each value in the dicts of `MAPPING_COLUMNS`."""
    records = {}
    for line, cells in rows:
        record: dict[str, str] = {}
        for name, cell in zip(header[1], cells, strict=False):
            if name in MAPPING_COLUMNS and cell:
                try:
                    record.update(_leaves(name, ast.parse(cell, mode="eval").body))
                except (SyntaxError, ValueError, RecursionError):
                    message = "this is not a dict. Correct it, or remove the row."
                    raise InputError(Fault(Place(str(file), line), name, message)) from None
        records[line] = record
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    yield header[0], names
    for line, record in records.items():
        yield line, [record.get(name, "") for name in names]


def _find_header(text: str, file: Path, configs: Configs, metric: str) -> tuple[list[str], Columns, list[Row]]:
    """Returns the header, its meaning and the rows below it. The delimiter is the one that gives the expected names."""
    problem = Fault(
        Place(str(file)), "", f"no row names the columns. Add one with {', '.join([*configs.targets, metric])}."
    )
    for delimiter in DELIMITERS:
        rows = _rows(text, delimiter, file)
        for line, cells in islice(rows, MAX_TITLE_ROWS):
            place = Place(str(file), line)
            columns = find_columns(cells, configs, metric, place)
            if not columns.keys and set(MAPPING_COLUMNS) <= set(cells):
                rows = _with_mappings_spread((line, cells), rows, file)
                _, cells = next(rows)
                columns = find_columns(cells, configs, metric, place)
            if columns.score is not None:
                return cells, columns, list(rows)
            if columns.keys:
                message = (
                    f"no column is named {metric!r}; there are {', '.join(cells):.300}. Rename the scores' column."
                )
                problem = Fault(place, "", message)
    raise InputError(problem)


def _number(cell: str, decimal_mark: str) -> float:
    """Raises ValueError with the cause, unless the cell is a number with the table's decimal mark and no other."""
    if set(cell) & (set(".,") - {decimal_mark}):
        problem = f"in {cell!r:.60}, the mark may be decimal or may group thousands."
        raise ValueError(f"{problem} Write numbers like 1024 or 0.5, with one kind of decimal mark in the table.")
    try:
        value = float(cell.removesuffix("%").replace(decimal_mark, "."))
    except ValueError:
        raise ValueError(f"{cell!r:.60} is not a number. Write it like 1024 or -0.5, or remove the row.") from None
    return value / 100 if cell.endswith("%") else value


def _options(distributions: list[Distribution]) -> list[Any]:
    return [option for choice in distributions if isinstance(choice, Choice) for option in choice.options]


def _is_numeric(distributions: list[Distribution]) -> bool:
    return all(map(is_number, _options(distributions)))


def _value(cell: str, distributions: list[Distribution], decimal_mark: str) -> Any:
    """Returns the option that a cell spells, or else its number or its text. A cell without a value gives NaN."""
    cell = cell.removeprefix("'")  # which keeps a spreadsheet from reading a formula
    if _is_numeric(distributions):
        return math.nan if cell.casefold() in BLANKS else _number(cell, decimal_mark)
    options = _options(distributions)
    value = parse_scalar(cell.lower())  # an empty cell is None, as pandas writes that
    with suppress(ValueError):  # it is a word
        if cell.startswith(("[", "(", "{")):
            value = read_yaml(cell.replace("(", "[").replace(")", "]"), "").data
        else:
            value = _number(cell, decimal_mark)
    exact = [option for option in options if fingerprint(option) in (fingerprint(cell), fingerprint(value))]
    in_any_case = [option for option in options if str(option).casefold() == cell.casefold()]
    if matches := exact + in_any_case:
        return matches[0]
    if is_number(value):
        return value
    return math.nan if cell in ("", "-") else cell


def read_results(file: Path, configs: Configs, metric: str) -> list[tuple[dict[str, Any], float]]:
    """Returns the values and the score in each row. Rows without a score, notes and totals are passed over.

    Args:
        file: A table with a column for each key of the space, and one for the metric.
        configs: Has the space.
        metric: The name of the objective.

    Raises:
        InputError: With the line and the column of the first cell that cannot be read.
    """
    header, columns, written_rows = _find_header(read_text(file), file, configs, metric)
    assert columns.score is not None
    width = len(header)
    rows = []
    for line, written in written_rows:
        cells = written + [""] * (width - len(written))
        if cells[columns.score].casefold() not in BLANKS and cells != header and not _REMARK.match(cells[0]):
            rows.append((line, cells))
    distributions = {key: configs.space.distributions_of(key) for key in columns.keys}
    numeric = [columns.score, *(index for key, index in columns.keys.items() if _is_numeric(distributions[key]))]
    # A spreadsheet writes its locale's decimal mark, and does not say which that is.
    numbers = (cells[index] for _, cells in rows for index in numeric)
    decimal_mark = "," if any(map(_SURE_DECIMAL_COMMA.fullmatch, numbers)) else "."

    results = []
    for line, cells in rows:
        place = Place(str(file), line)
        if any(cells[width:]):
            raise InputError(Fault(place, "", "this row has more cells than the header. Quote any cell with a comma."))
        params = {}
        column = metric
        try:
            score = _number(cells[columns.score], decimal_mark)
            for column, index in columns.keys.items():
                params[column] = _value(cells[index], distributions[column], decimal_mark)
        except ValueError as error:
            raise InputError(Fault(place, column, str(error))) from None
        params = {key: value for key, value in params.items() if not (isinstance(value, float) and math.isnan(value))}
        if params:
            results.append((params, score))
    return results
