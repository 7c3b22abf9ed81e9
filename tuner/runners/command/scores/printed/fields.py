"""Finds the named numbers in one line of a program's output."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tuner.core.steps import step_name
from tuner.record.values import flattened
from tuner.runners.command.scores.labels import phase_of
from tuner.runners.command.scores.readings import Phase

MAX_OTHER_METRICS = 50

_NUMBER = r"""
    [-+\N{MINUS SIGN}]?
    (?: (?: [1-9]\d{0,2} (?:,\d{3})++ \.\d++
          | \d++ (?: \.\d++ | (?:,\d++)++ (?!\.\d) )?+
          | \.\d++
        ) \.?+ (?:[eE][-+]?\d++)?+ (?!\d)
      | (?i: nan | inf(?:inity)? ) \b
    )"""
# A number, perhaps in quotes, in brackets or inside `tensor(...)`, and perhaps out of a total, as in `9871/10000`.
_VALUE = rf"""
    (?: [A-Za-z][\w.]{{0,30}} \( )? (?P<bracket> \[++ [ ]*+ )? ['"]?
    (?P<number> {_NUMBER} )
    (?: (?P<scale> [kKM] ) \b | [ ]? / [ ]? (?P<total> [1-9]\d*+ ) (?![\w./]) )?"""
_NAME_START = r"(?<!\w) (?<!\w[-./@])"  # `loss` does not start inside `val_loss`, `val/loss` or `val-loss`
_AFTER_DATA_SET = r"\t \w{1,20} - "  # but it does in XGBoost's `\teval-loss`
_ANY_NAME = r"[^\W\d] [\w./@-]{0,80}+"
_AFTER_NAME = r"""
    (?: ['"]? [ \t]*+ (?P<note> [(\[] [^()\[\]\d] [^()\[\].]{0,30} [)\]] )? [ \t]*+
        (?P<separator> [=:：] ) [ \t]*+
        (?: [-\d.]++ [ ]* (?: -+> | → ) [ ]* )?  # the value before a change
      | [ \t]++ )"""

_GROUPED = re.compile(r"\D?\d{1,3}(?:,\d{3})+(?:,\d{3}|\.\d+)\S*")  # as no decimal comma or list is written
_DECIMAL_COMMA = re.compile(r"(?!\D?[1-9]\d{0,2},\d{3}(?!\d)) [^,.]+ , [^,.]+ \.?", re.VERBOSE)  # as no thousands are
_ONE_VALUE = re.compile(rf"\s* {_VALUE}", re.VERBOSE)
_WHOLE_CELL = re.compile(rf"\s* {_VALUE} \s* %? \s* \*? \s*", re.VERBOSE)
# With only spaces after the name, prose looks much the same.
_NEXT_FIELD = rf"[ ] (?:{_ANY_NAME}[ ])? {_ANY_NAME} [ :=]++ (?: -?\.?\d | nan )"
_ENDS_FIELD = re.compile(rf"%? (?: [ ]? (?: [,;|(±\t] | :?$ | :[ ] ) | [ ]{{2}} | {_NEXT_FIELD} )", re.VERBOSE)
_PROSE = re.compile(r"[:\w]|[ ](?:is|are|was|will|would|should|means)\b")
_ROUND = re.compile(r"\[?(\d{1,12})[\]:]\t")  # as XGBoost, LightGBM and CatBoost start their lines
_LAST_ITEM = re.compile(r"[^\[\]]*[, ]([^\[\], ]+) *\]")
_QUALIFIER = re.compile(r"(?<![\w./=:-])([^\W\d][\w'-]*) $")
_LABELLED_VALUE = re.compile(
    rf"%?[ ]*\( (?i: val | valid | validation | eval | test ) [ :=]+ {_VALUE} %? \)", re.VERBOSE
)
_SECOND_VALUE = re.compile(rf"%?[ ]?/[ ]?(?=[-+]?\d*\.\d) {_VALUE}", re.VERBOSE)


@dataclass(frozen=True, slots=True)
class Number:
    """A printed number.

    Attributes:
        tolerance: Half the unit of its last digit.
        ambiguous: Its text, if a comma in it may be a decimal one, as in `1,250`. Its value then ignores that.
    """

    value: float
    tolerance: float = 0.0
    ambiguous: str = ""


@dataclass(frozen=True, slots=True)
class Field:
    """A name and its number.

    Attributes:
        start: Where the name starts in its line.
        end: Where the number ends.
        qualifier: The word just before the name, as `val` is in `val loss`.
        note: What stands in brackets between the two, as in `loss (val): 0.3`.
        total: What the number is out of, as in `3/10`. The number is then the quotient.
    """

    name: str
    number: Number
    start: int
    end: int
    qualifier: str = ""
    note: str = ""
    total: float | None = None
    is_in_brackets: bool = False
    is_last_of_list: bool = False


def _number(match: re.Match[str]) -> Number:
    written = match["number"]
    has_decimal_comma = _DECIMAL_COMMA.fullmatch(written)
    text = written.replace("\N{MINUS SIGN}", "-").replace(",", "." if has_decimal_comma else "")
    text = re.sub(r"\.(?!\d)", "", text)  # the full stop of a sentence
    value = float(text)
    if match["total"]:
        return Number(value / float(match["total"]))
    if match["scale"]:
        return Number(value * (1e6 if match["scale"] == "M" else 1e3))
    digits, _, exponent = text.lower().partition("e")
    tolerance = float(f"0.5e{int(exponent[:9] or 0) - len(digits.partition('.')[2])}")
    is_ambiguous = "," in written and not has_decimal_comma and not _GROUPED.fullmatch(written)
    return Number(value, tolerance, written if is_ambiguous else "")


def number_at(text: str) -> Number | None:
    """Returns the number that some text starts with."""
    match = _ONE_VALUE.match(text)
    return _number(match) if match else None


def number_in_cell(cell: str) -> Number | None:
    """Returns the number of a table's cell that holds nothing else."""
    match = _WHOLE_CELL.fullmatch(cell)
    return _number(match) if match else None


def second_value(line: str, field: Field) -> Number | None:
    """Returns the other number of a pair, as in `train/val loss: 0.5/0.3` or `loss: 0.5 (val: 0.3)`."""
    match = _SECOND_VALUE.match(line, field.end) or _LABELLED_VALUE.match(line, field.end)
    return _number(match) if match else None


class FieldFinder:
    """Finds the fields of one name, which may hold spaces, or else of any name.

    Example:
        >>> [(field.qualifier, field.number.value) for field in FieldFinder("loss").find("loss=1, val loss 2.5")]
        [('', 1.0), ('val', 2.5)]
    """

    def __init__(self, name: str | None = None) -> None:
        start = f"(?: {_NAME_START} | {_AFTER_DATA_SET} )" if name else _NAME_START
        self._pattern = re.compile(
            f"{start} (?P<name> {re.escape(name) if name else _ANY_NAME} ) {_AFTER_NAME} {_VALUE}", re.VERBOSE
        )

    def find(self, line: str) -> Iterator[Field]:
        """Yields the fields from left to right."""
        for match in self._pattern.finditer(line):
            if not match["separator"] and not _is_field(match):
                continue
            qualifier = _QUALIFIER.search(line, max(0, match.start("name") - 40), match.start("name"))
            last_item = _LAST_ITEM.match(line, match.end()) if match["bracket"] else None
            number = (last_item and number_at(last_item[1])) or _number(match)
            yield Field(
                match["name"],
                number,
                match.start("name"),
                match.end(),
                qualifier=qualifier[1] if qualifier else "",
                note=match["note"] or "",
                total=float(match["total"]) if match["total"] else None,
                is_in_brackets=bool(match["bracket"]),
                is_last_of_list=last_item is not None,
            )


def _is_field(match: re.Match[str]) -> bool:
    """Returns whether a name and a number with only spaces between them belong together."""
    line = match.string
    if _ENDS_FIELD.match(line, match.end()):
        return True
    is_plain_to_see = step_name([match["name"]]) or not match["number"].isdigit()
    return bool(is_plain_to_see) and not _PROSE.match(line, match.end())


ANY_FIELD = FieldFinder()


def json_values(line: str) -> dict[str, object]:
    """Returns the values of a JSON object in the line, with dots between the keys of nested objects."""
    try:
        return flattened(json.loads(line[line.index("{") : line.rindex("}") + 1], parse_int=float))
    except (ValueError, RecursionError):
        return {}


def metrics_in(line: str) -> dict[str, float]:
    """Returns the named numbers of a line. Of a counter such as `epoch 3/10`, that is the count.

    Example:
        >>> metrics_in("epoch 3/10 | train loss 1.5 | val/loss: 1e-3 | acc=93.5%")
        {'epoch': 3.0, 'train loss': 1.5, 'val/loss': 0.001, 'acc': 93.5}
    """
    metrics = {name: value for name, value in json_values(line).items() if isinstance(value, float)}
    if not metrics:
        if boosting_round := _ROUND.match(line):
            metrics["iteration"] = float(boosting_round[1])
        for field in ANY_FIELD.find(line):
            if field.is_last_of_list:
                continue
            name = field.name
            is_counter = step_name([name]) or name.lower() in ("batch", "fold")
            if not is_counter and phase_of([field.qualifier]) is not Phase.UNLABELLED:
                name = f"{field.qualifier} {name}"
            value = field.number.value
            if field.total and is_counter:
                value = round(value * field.total, 6)
            metrics.setdefault(name, value)
    return dict(list(metrics.items())[:MAX_OTHER_METRICS])
