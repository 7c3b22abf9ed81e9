"""Recognises values that are spelt as in Python, Hydra or W&B, which YAML would read as text in silence."""

from __future__ import annotations

import re
from typing import Any

from tuner.spec.files.scalars import is_number, parse_scalar

MAX_CHECKED_LENGTH = 200

_NUMBER = r"[-+]?(?:\d[\d_]*+\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_NON_FINITE = re.compile(r"""(?:float\(['"]?)?(-?)\+?(?:(?:math|np|numpy|torch)\.)?(inf|nan)(?:inity)?['"]?\)?""", re.I)
_TUPLE = re.compile(r"\((.*,.*|)\)")
_TRAILING_TEXT = re.compile(rf"({_NUMBER}|true|false|null)\s*(?:[,;]|[,;]?\s*(?:#|//|/\*).*|\s;.*)", re.I)
_NUMBERS_WITH_COMMAS = re.compile(rf"{_NUMBER}(?:\s*,\s*{_NUMBER})+")
_DATE = re.compile(r"\d+/\d+/\d+")
_FUNCTION = re.compile(r"\b(?:(?:math|np)\.)?(?:int|float|round|min|max|sqrt|log|exp|pow)(?=\()")
_OPERATOR = re.compile(r"[\d).]\s*+(?:\*\*?|//?|[%^+\N{MULTIPLICATION SIGN}]|-\s)\s*+[-(.\d]")
_DASHES = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_SWEEP = re.compile(
    r"(?:tag\((?P<log>log)\w*, *)?(?P<int>int\()?(?:(?:tune|hp|np|trial)\.(?:random\.|suggest_)?)?"
    r"(?P<name>interval|range|arange|linspace|logspace|choice|categorical|grid_search|q?(?:log)?(?:uniform|randint))"
    r"\((?P<arguments>.*?)\)*"
)


def is_arithmetic(text: str) -> bool:
    """Returns whether text is a calculation on numbers, such as `64 * 4` or `2**-10`."""
    if len(text) > MAX_CHECKED_LENGTH or _DATE.fullmatch(text):
        return False
    bare = _FUNCTION.sub("", text)
    has_only_numbers = re.fullmatch(r"[-+*/%^\N{MULTIPLICATION SIGN}(), ]*", re.sub(_NUMBER, "", bare))
    return bool(has_only_numbers and _OPERATOR.search(bare))


def sweep_fix(text: str) -> str | None:
    """Returns our spelling of a Hydra, Ray Tune or Python range, such as `interval(0, 1)`, or None for other text."""
    match = _SWEEP.fullmatch(text[:MAX_CHECKED_LENGTH])
    if not match:
        return None
    name = match["name"]
    arguments = match["arguments"].strip("[] ")
    if name in ("choice", "categorical", "grid_search"):
        return f"{{choice: [{arguments}]}}"
    if name in ("interval", "uniform", "loguniform") and "," in arguments:
        kind = "uniform"
        if match["int"]:
            kind = "int"
        if match["log"] or name == "loguniform":
            kind = f"log{kind}"
        return f"{{{kind}: [{arguments}]}}"
    return "{int: [low, high]}, {uniform: [low, high]} or {quniform: [low, high, q]}, which include both ends"


def text_fix(text: str) -> str | None:
    """Returns advice for unquoted text that was probably not meant as text, or None if it looks like text."""
    if len(text) > MAX_CHECKED_LENGTH:
        return None
    if text == "None":
        return "Write null"
    if match := _NON_FINITE.fullmatch(text):
        return f"Write {match[1]}.{match[2].lower()}"
    if sweep := sweep_fix(text):
        return f"A range goes under `space`, as {sweep}"
    if match := _TUPLE.fullmatch(text):
        items = match[1].rstrip(", ").replace("(", "[").replace(")", "]")
        return f"Write [{items}], or !!python/tuple [{items}]"
    if match := _TRAILING_TEXT.fullmatch(text):
        return f"Write {match[1]} alone. A comment starts with a space and #"
    if _NUMBERS_WITH_COMMAS.fullmatch(text):
        return f"Write a list as [{text}], and a number with a decimal point and no commas"
    if is_arithmetic(text):
        return "YAML does no arithmetic, so write the result"
    if is_number(parse_scalar(text.translate(_DASHES))):
        return f"Write {text.translate(_DASHES)}, with a plain hyphen"
    return None


def foreign_distribution_fix(written: dict[Any, Any]) -> str | None:
    """Returns our spelling of a distribution that is written as W&B, Optuna, Ray Tune or NNI would, or else None."""
    for key in ("values", "choices", "grid_search"):
        if isinstance(written.get(key), list):
            return f"{{choice: {written[key]!r:.80}}}"
    for low_key, high_key in (("min", "max"), ("low", "high"), ("lower", "upper")):
        if low_key in written and high_key in written:
            return _range_spelling(written, written[low_key], written[high_key])
    if "distribution" in written or "_type" in written:
        return "{uniform: [low, high]}, {loguniform: [low, high]}, {normal: [mean, sd]} or {choice: [a, b]}"
    return None


def _range_spelling(written: dict[Any, Any], low: Any, high: Any) -> str:
    name = str(written.get("distribution") or written.get("type") or "")
    if name in ("log_uniform", "q_log_uniform"):
        return "{loguniform: [low, high]}, whose bounds are values and not logarithms"
    log = ""
    if "log" in name or written.get("log"):
        log = "log"
    if step := written.get("q") or written.get("step"):
        return f"{{q{log}uniform: [{low}, {high}, {step}]}}"
    if "int" in name or (not name and isinstance(low, int) and isinstance(high, int)):
        return f"{{{log}int: [{low}, {high}]}}"
    return f"{{{log}uniform: [{low}, {high}]}}"
