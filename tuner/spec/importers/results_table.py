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
from tuner.spec.files.scalars import is_number, parse_scalar
from tuner.spec.importers.table_columns import Columns, find_columns
from tuner.spec.space.configs import Configs
from tuner.spec.space.distributions import Choice, Distribution

MAX_BYTES = 20_000_000
MAX_TITLE_ROWS = 50
DELIMITERS = ",;\t|"
BLANKS = ("", "-", "–", "—", "n/a", "na", "#n/a", "none", "null", "?")
MAPPING_COLUMNS = ("summary", "config")  # W&B's recipe for an export writes a run's dicts into these

_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

Row = tuple[int, list[str]]  # with its line


def _rows(text: str, delimiter: str, file: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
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


def _number(cell: str, has_decimal_commas: bool) -> float:
    """Raises ValueError with the cause, if the cell is not a number or could be either of two."""
    text = cell.removesuffix("%").strip()
    if _EITHER_MARK.fullmatch(text) and ("," in text or has_decimal_commas):
        raise ValueError(
            f"in {cell!r}, the mark may be decimal or may group thousands. Write numbers like 1024 or 0.5."
        )
    try:
        value = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        raise ValueError(f"{cell!r:.60} is not a number. Write it like 1024 or -0.5, or remove the row.") from None
    return value / 100 if cell.endswith("%") else value


def _is_numeric(distribution: Distribution) -> bool:
    return not isinstance(distribution, Choice) or all(map(is_number, distribution.options))


def _value(cell: str, distributions: list[Distribution], has_decimal_commas: bool) -> Any:
    """Returns the option that a cell spells, or its number. It returns NaN for a cell without a value."""
    cell = cell.removeprefix("'")  # which keeps a spreadsheet from reading a formula
    is_blank = cell.casefold() in BLANKS
    if all(map(_is_numeric, distributions)):
        return math.nan if is_blank else _number(cell, has_decimal_commas)
    options = [option for choice in distributions if isinstance(choice, Choice) for option in choice.options]
    spelt = [cell, parse_scalar(cell.lower())]  # an empty cell is None, as pandas writes that
    with suppress(ValueError):
        spelt.append(_number(cell, has_decimal_commas))
    if cell.startswith(("[", "(", "{")):
        with suppress(InputError):
            spelt.append(read_yaml(cell.replace("(", "[").replace(")", "]"), "").data)
    prints = [fingerprint(value) for value in spelt]
    exact = [option for option in options if fingerprint(option) in prints]
    loose = [option for option in options if str(option).casefold() == cell.casefold()]
    numbers = filter(is_number, spelt)
    return [*exact, *loose, *numbers, math.nan if cell in ("", "-") else cell][0]


def _read_text(file: Path) -> str:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(
            Fault(Place(str(file)), "", f"this is over {MAX_BYTES // 10**6} MB. Keep fewer rows or columns.")
        )
    try:
        return file.read_text("utf-8-sig")
    except UnicodeError:
        raise InputError(Fault(Place(str(file)), "", "this is not UTF-8 text. Save it as CSV in UTF-8.")) from None


def read_results(file: Path, configs: Configs, metric: str) -> list[tuple[dict[str, Any], float]]:
    """Returns the values and the score in each row. Rows without a score, notes and totals are passed over.

    Args:
        file: A table with a column for each key of the space, and one for the metric.
        configs: Has the space.
        metric: The name of the objective.

    Raises:
        InputError: With the line and the column of the first cell that cannot be read.
    """
    header, columns, rows = _find_header(_read_text(file), file, configs, metric)
    assert columns.score is not None
    width = len(header)
    distributions: dict[str, list[Distribution]] = {key: [] for key in configs.targets}
    for dimension in configs.space.dimensions.values():
        distributions.setdefault(dimension.label, []).append(dimension.distribution)
    used = [columns.score, *columns.keys.values()]
    has_decimal_commas = any(
        _DECIMAL_COMMA.fullmatch(cells[index]) for _, cells in rows for index in used if index < len(cells)
    )

    results = []
    for line, written in rows:
        cells = written + [""] * (width - len(written))
        if cells[columns.score].casefold() in BLANKS or cells == header or _is_remark(cells):
            continue
        place = Place(str(file), line)
        if any(cells[width:]):
            raise InputError(Fault(place, "", "this row has more cells than the header. Quote any cell with a comma."))
        params = {}
        column = metric
        try:
            score = _number(cells[columns.score], has_decimal_commas)
            for column, index in columns.keys.items():
                params[column] = _value(cells[index], distributions[column], has_decimal_commas)
        except ValueError as error:
            raise InputError(Fault(place, column, str(error))) from None
        params = {key: value for key, value in params.items() if not (isinstance(value, float) and math.isnan(value))}
        if params:
            results.append((params, score))
    return results


def _is_remark(cells: list[str]) -> bool:
    """Returns whether the row is a comment, or sums up the others."""
    return bool(re.match(r"#(?![\dA-Z/]+[!?]?$)|(grand )?(total|average)\W*$", cells[0], re.IGNORECASE))
