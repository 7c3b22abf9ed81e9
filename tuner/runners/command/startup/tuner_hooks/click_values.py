"""Spells the values that a command passes for the options of click and Typer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .passed_values import Passed, passed_values
from .wrapping import wrap


def _option_for(passed: Passed, command: Any) -> Any:
    options = [param for param in command.params if param.param_type_name == "option"]
    by_flag = [option for option in options if any(map(passed.names, option.opts))]
    by_name = [option for option in options if passed.names(option.name or "")]
    return next(iter(by_flag + by_name), None)


def _type_name(option: Any) -> str:
    if hasattr(option, "type_descriptor"):  # Typer's own options, in its later versions
        return getattr(option.type_descriptor.annotation, "__name__", "")
    return getattr(option.type, "name", "")


def _spelling(passed: Passed, option: Any) -> list[str]:
    flag = passed.flag_among(option.opts)
    value = passed.value
    has_default = option.default is not None and type(option.default).__name__ != "Sentinel"
    if option.is_flag and isinstance(value, bool):
        if not value and not option.secondary_opts and option.default is True and passed.names(option.name):
            passed.refuse(f"{flag} has no opposite. Declare it as {flag}/--no-{flag.lstrip('-')}")
        return [flag] if value else option.secondary_opts[:1]
    if value is None and not has_default and not option.required:
        return []
    if value is None and _type_name(option) in ("text", "str"):
        passed.refuse(f"no argument makes {flag} None. Remove its default, or replace null with a text in quotes")
    if isinstance(value, list) and option.multiple:
        return [f"{flag}={item}" for item in value]
    if isinstance(value, list) and option.nargs > 1:
        return [flag, *map(str, value)]
    if option.is_flag or option.nargs > 1:  # what follows it is another argument, or one of several
        return passed.arguments
    if isinstance(value, float) and value.is_integer() and _type_name(option).startswith("int"):
        return passed.joined(flag, str(int(value)))
    return passed.joined(flag, passed.text)


def _parse(original: Callable[..., Any], command: Any, ctx: Any, args: list[str]) -> Any:

    if not hasattr(command, "list_commands"):  # a group hands most of its arguments on
        for passed in passed_values():
            option = _option_for(passed, command)
            if option and passed.position(args) is not None:
                passed.respell(args, _spelling(passed, option))
    return original(command, ctx, args)


def hook_click(module: Any) -> None:
    """Hooks the parsing of a command's arguments."""
    wrap(module.Command, "parse_args", _parse)
