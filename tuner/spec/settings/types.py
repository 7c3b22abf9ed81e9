"""The types of settings, each with its checks and its form in the JSON Schema."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
)

from tuner.core.conditions import parse_conditions
from tuner.spec.settings.amounts import Amount, parse_amount, parse_bytes, parse_length, parse_time


def _whole(value: Any) -> Any:
    """Accepts a float such as 1e3 where an int is expected."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def as_switch(value: Any) -> Any:
    """Reads `true` as a block with its defaults, and `false` as no block."""
    if value is True:
        return {}
    if value is False:
        return None
    return value


def as_list(value: Any) -> Any:
    """Accepts a single item where a list is expected."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _condition(text: str) -> str:
    parse_conditions(text)
    return text


def _gpus(value: Any) -> Any:
    is_share = type(value) in (int, float) and value >= 0 and (value < 1 or value % 1 == 0)
    if value not in ("auto", "shared") and not is_share:
        raise ValueError(f"expected auto, shared, a whole number or a fraction below 1, got {value!r}.")
    return value


def _cpus(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError(f"expected a whole number or a fraction below 1, got {value!r}. Round it.")
    return value


def _variables(value: Any) -> Any:
    """Returns variables by name, with None for one that is passed on. No error shows a value, as it may be secret."""
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        value = dict.fromkeys(value)
    if not isinstance(value, dict):
        raise ValueError("expected a list of names, like [HF_TOKEN], or a mapping of names to values.")
    variables = {}
    for name, text in value.items():
        if assigned := re.match(r"(\w*)\s*[=:]", str(name)):
            raise ValueError(f"{assigned[1]} has its value in its name. Write a mapping: {{{assigned[1]}: VALUE}}.")
        if type(text) not in (str, int, float, type(None)):
            raise ValueError(f"the value of {name} is not text. Put quotes around it.")
        variables[name] = text
        if text is not None:
            variables[name] = str(text)
    return variables


def _pattern(text: str) -> str:
    try:
        groups = re.compile(text).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"this is not a regular expression: {error}. Check it, and put it in single quotes.") from None
    if groups != 1:
        raise ValueError(f"this has {groups} groups, and needs one around the number, like 'loss is (\\S+)'.")
    return text


def _use(value: Any) -> Any:
    if value in ("best", "last"):
        return value
    if isinstance(value, dict) and list(value) == ["mean_of_last"]:
        count = _whole(value["mean_of_last"])
        if type(count) is int and 1 <= count < 2**63:
            return {"mean_of_last": count}
    raise ValueError(f"expected best, last, or a count of evaluations like {{mean_of_last: 20}}, got {value!r:.80}.")


def _instance(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {CLASS: value}
    if isinstance(value, dict) and isinstance(value.get(CLASS), str) and all(isinstance(key, str) for key in value):
        return value
    raise ValueError(f"expected a class and its arguments, like {{class: mine.py:Mine, seed: 1}}, got {value!r:.80}.")


def _length_text(length: Amount) -> str | None:
    if length.is_unlimited:
        return None
    return str(length)


CLASS = "class"  # the key that names the class of an `Instance`; the others are its arguments
_AS_TEXT = WithJsonSchema({"type": "string"})
Span = Annotated[Amount, PlainValidator(parse_amount), PlainSerializer(str), _AS_TEXT]
Length = Annotated[Amount, PlainValidator(parse_length), PlainSerializer(_length_text), _AS_TEXT]
Delay = Annotated[
    Amount, PlainValidator(lambda text: parse_amount(text, allow_zero=True)), PlainSerializer(str), _AS_TEXT
]
Time = Annotated[Amount, PlainValidator(parse_time), PlainSerializer(str), _AS_TEXT]
Bytes = Annotated[int, PlainValidator(parse_bytes), PlainSerializer(lambda size: f"{size} B"), _AS_TEXT]
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Positive = Annotated[float, Field(gt=0)]
_MEAN_OF_LAST = {
    "type": "object",
    "properties": {"mean_of_last": {"type": "integer", "minimum": 1}},
    "required": ["mean_of_last"],
    "additionalProperties": False,
}
Use = Annotated[Any, PlainValidator(_use), WithJsonSchema({"anyOf": [{"enum": ["best", "last"]}, _MEAN_OF_LAST]})]
Gpus = Annotated[
    Any, PlainValidator(_gpus), WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["auto", "shared"]}]})
]
Cpus = Annotated[float, Field(ge=0.001), AfterValidator(_cpus)]
Condition = Annotated[str, AfterValidator(_condition)]
Variables = Annotated[dict[str, str | None], BeforeValidator(_variables), WithJsonSchema({"type": ["array", "object"]})]
Text = Annotated[str, Field(min_length=1)]
Instance = Annotated[
    Any, PlainValidator(_instance), WithJsonSchema({"type": ["object", "string"], "required": [CLASS]})
]
