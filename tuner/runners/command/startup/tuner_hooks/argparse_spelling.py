"""Spells a value for the argparse action that takes it."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from .passed_values import Passed

BOOLEAN_TEXTS = {True: ("True", "true", "1", "yes", "on"), False: ("False", "false", "0", "no", "off", "")}


def is_switch(action: Any) -> bool:
    """Returns whether an action is `store_true`, `store_false` or `BooleanOptionalAction`."""
    if isinstance(action, argparse._StoreConstAction):
        return isinstance(action.const, bool)
    return type(action).__name__ == "BooleanOptionalAction"  # Python 3.8 lacks the class


def switch_state(passed: Passed, action: Any) -> bool:
    """Returns what a switch should store. `no-amp: true` asks for the flag, whatever that stores."""
    if passed.names(action.dest):
        return bool(passed.value)
    return bool(passed.value) == _stored_by(action, passed.flag_among(action.option_strings))


def spelling(passed: Passed, action: Any, parser: Any, default: Any) -> list[str] | None:
    """Returns the arguments that give an action the value, or None if only the script knows what it does with them."""
    flag = passed.flag_among(action.option_strings)
    value = passed.value
    if is_switch(action) and value in (True, False):
        return _switch(passed, action, parser, default)
    if isinstance(action, argparse._CountAction) and isinstance(value, int):
        return [flag] * (value - (default or 0)) if value >= (default or 0) else None
    if isinstance(action, argparse._StoreConstAction) and isinstance(value, bool):
        return [flag] if value else []
    if value is None and default is None and not action.required:
        return []
    if isinstance(action, argparse._AppendAction) and isinstance(value, list):
        return _appended(passed, action, flag, list(default or []))
    if not isinstance(action, argparse._StoreAction):
        return None
    if value is None:
        return _null(passed, action, flag, default)
    if action.nargs in (None, "?"):
        return _single(passed, action, flag, default)
    if isinstance(value, list):
        return [flag, *(_item(item, action) for item in value)]
    return None  # it may be one of several, as in `--betas ${beta1} ${beta2}`


def _stored_by(switch: Any, flag: str) -> bool:
    return not flag.startswith("--no-") if switch.const is None else bool(switch.const)


def _switch(passed: Passed, action: Any, parser: Any, default: Any) -> list[str]:
    wanted = switch_state(passed, action)
    own_flag = passed.flag_among(action.option_strings)
    if _stored_by(action, own_flag) == wanted:
        return [own_flag]
    for other in parser._actions:
        if other.dest == action.dest and is_switch(other):
            for flag in other.option_strings:
                if _stored_by(other, flag) == wanted:
                    return [flag]
    if bool(default) != wanted:
        passed.refuse(
            f"it is {bool(default)} with {own_flag} and without it. Declare {own_flag} with "
            "action=argparse.BooleanOptionalAction, or take the value out of the search"
        )
    return []


def _appended(passed: Passed, action: Any, flag: str, default: list[Any]) -> list[str]:
    if passed.value[: len(default)] != default:
        passed.refuse(f"{flag} appends to its default, {default}. Remove that default from the script")
    added = passed.value[len(default) :]
    if action.nargs in (None, "?"):
        return [f"{flag}={_item(item, action)}" for item in added]
    groups = added if all(isinstance(item, list) for item in added) else [added]
    return [word for group in groups for word in (flag, *(_item(item, action) for item in group))]


def _null(passed: Passed, action: Any, flag: str, default: Any) -> list[str]:
    if action.nargs == "?" and action.const is None:
        return [flag]
    if action.type in (None, str, int, float, bool, Path):
        passed.refuse(
            f"no argument makes {flag} None, and without one it is {default!r:.80}. Give it default=None in the "
            "script, or replace null with what the script takes for none, such as 'none' in quotes"
        )
    return passed.joined(flag, _text_that_gives(None, action.type, ("None", "none", "null", "")) or "None")


def _single(passed: Passed, action: Any, flag: str, default: Any) -> list[str]:
    value = passed.value
    text = None
    if isinstance(value, bool):
        convert = action.type
        if convert in (None, str) and isinstance(
            default, bool
        ):  # the script tests its truth, and any text but "" is true
            if default is value is False:
                return []
            convert = bool
        text = _text_that_gives(value, convert, BOOLEAN_TEXTS[value])
        if text is None and _text_that_gives(not value, convert, (passed.text,)):
            passed.refuse(f"the type of {flag} reads {value} as {not value}. Put the text that it expects in the space")
    elif isinstance(value, list):
        if action.type in (list, tuple, set):
            passed.refuse(f"type={action.type.__name__} splits {flag} into characters. Declare it with nargs='+'")
        items = [str(item) for item in value]
        text = _text_that_gives(value, action.type, (passed.text, json.dumps(value), ",".join(items), " ".join(items)))
    elif action.type is int:
        text = _item(value, action)
    return passed.joined(flag, passed.text if text is None else text)


def _text_that_gives(value: Any, convert: Callable[[str], Any] | None, texts: tuple[str, ...]) -> str | None:
    """Returns the first text that the script's own `type=` turns into the value."""
    if not callable(convert) or isinstance(convert, argparse.FileType):
        return None
    for text in texts:
        try:
            result = convert(text)
            if (list(result) if isinstance(result, tuple) else result) == value:
                return text
        except (Exception, SystemExit):  # the script's own code may reject a text in any way
            continue
    return None


def _item(value: Any, action: Any) -> str:
    if action.type is bool and value is False:
        return ""
    if action.type is int and isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, float) and value < 0:  # argparse would take -1e-05 for an option
        return format(Decimal(repr(value)), "f")
    return str(value)
