"""Sees to it that argparse gives a script the values that its command passes.

argparse has no public way to list a parser's actions or to see them act, so `_actions` and `_get_values` are used.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import Any

from tuner_connection import DROPPED, TAKEN

from .argparse_spelling import is_switch, spelling, switch_state
from .passed_values import Passed, passed_values
from .wrapping import wrap


class _Leftovers(list):
    """The arguments that a parser did not know. A script that reads them may use them in any way."""

    dropped: tuple[Passed, ...] = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)  # a checkpoint must load without this class

    def __radd__(self, other: list[str]) -> list[str]:
        return other + list(self)


def _note_reading(original: Callable[..., Any], leftovers: _Leftovers, *args: Any) -> Any:
    for passed in leftovers.dropped:
        passed.note(TAKEN)
    leftovers.dropped = ()
    return original(leftovers, *args)


for _method in ("__iter__", "__reversed__", "__getitem__", "__contains__", "__add__", "copy", "index", "pop"):
    wrap(_Leftovers, _method, _note_reading)


def _is_launcher(parser: Any) -> bool:
    """Returns whether a parser takes a program and hands it the remaining arguments, as torchrun's does."""
    positionals = [action for action in parser._actions if not action.option_strings]
    return len(positionals) > 1 and positionals[-1].nargs == argparse.REMAINDER


def _action_for(passed: Passed, parser: Any) -> Any:
    options = [action for action in parser._actions if action.option_strings]
    exact = [action for action in options if passed.flag in action.option_strings]
    alike = [action for action in options if any(map(passed.names, action.option_strings))]
    by_destination = [action for action in options if passed.names(action.dest)]
    return next(iter(exact + alike + by_destination), None)


def _check(passed: Passed, action: Any, spelt: list[str], held: Any, calls: list[tuple[Any, list[str], Any]]) -> None:
    """Refuses a value that something else has overridden. What the script's `type=` made of it is never questioned."""
    if is_switch(action) and passed.value is not None:
        is_kept = bool(held) == switch_state(passed, action)
    elif isinstance(action, argparse._AppendAction) and action.nargs is None and passed.value is not None:
        is_kept = len(held or []) == len(passed.value)
    elif not isinstance(action, argparse._StoreAction):
        return
    elif not spelt:
        is_kept = not held
    else:
        texts = spelt[1:] or spelt[0].split("=", 1)[1:]
        results = [result for called, strings, result in calls if called is action and strings == texts]
        is_kept = not results or held is results[-1] or repr(held) == repr(results[-1])
    if not is_kept:
        flag = passed.flag_among(action.option_strings)
        passed.refuse(
            f"another argument sets {flag} too, so the script gets {held!r:.80}. Remove that one from the command, "
            "or from the shell script that it starts"
        )


class _Parsing:
    """Follows the parsers of one process."""

    def __init__(self, values: list[Passed]) -> None:
        self._values = values
        self._depth = 0  # above 0 in a subcommand's parser
        self._leftovers: list[str] | None = None
        self._calls: list[tuple[Any, list[str], Any]] = []

    def get_values(self, original: Callable[..., Any], parser: Any, action: Any, strings: list[str]) -> Any:
        """Notes what an action has made of its arguments."""
        result = original(parser, action, strings)
        if self._depth:
            self._calls.append((action, strings, result))
        return result

    def parse(self, original: Callable[..., Any], parser: Any, args: Any = None, namespace: Any = None) -> Any:
        """Stands in for `parse_known_args`."""
        if _is_launcher(parser):
            return original(parser, args, namespace)
        given = sys.argv[1:] if args is None else args
        arguments = list.copy(given) if isinstance(given, list) else list(given)  # which is no reading of leftovers
        values = self._values_in(arguments, is_handed_on=self._depth > 0 or given is self._leftovers)
        spellings = []
        for passed in values:
            action = _action_for(passed, parser)
            if action is None or passed.position(arguments) is None:
                continue
            default = getattr(namespace, action.dest, parser.get_default(action.dest))
            spelt = spelling(passed, action, parser, None if default is argparse.SUPPRESS else default)
            if spelt is not None:
                passed.respell(arguments, spelt)
                spellings.append((passed, action, spelt))

        self._depth += 1
        try:
            namespace, leftovers = original(parser, arguments, namespace)
        finally:
            self._depth -= 1
        for passed, action, spelt in spellings:
            _check(passed, action, spelt, getattr(namespace, action.dest, None), self._calls)
        if self._depth:
            return namespace, leftovers
        self._calls.clear()
        self._leftovers = self._watched(leftovers, values)
        return namespace, self._leftovers

    def _values_in(self, arguments: list[str], *, is_handed_on: bool) -> list[Passed]:
        """Returns the values among some arguments. Those that are left out count only on the command's own line."""
        is_from_argv = is_handed_on or arguments == sys.argv[1:] or any(word in sys.argv for word in arguments)
        is_command_line = is_from_argv and all(passed.position(sys.argv) is not None for passed in self._values)
        present = [passed for passed in self._values if passed.position(arguments) is not None]
        return [passed for passed in present if passed.arguments or is_command_line]

    def _watched(self, leftovers: list[str], values: list[Passed]) -> list[str]:
        dropped = tuple(passed for passed in values if passed.arguments and passed.position(leftovers) is not None)
        for passed in values:
            if passed.arguments:
                passed.note(DROPPED if passed in dropped else TAKEN)
        if not dropped:
            return leftovers
        watched = _Leftovers(leftovers)
        watched.dropped = dropped
        return watched


def hook_argparse(module: Any) -> None:
    """Hooks `parse_known_args`, which every other way to parse calls."""
    values = passed_values()
    if values:
        parsing = _Parsing(values)
        wrap(module.ArgumentParser, "parse_known_args", parsing.parse)
        wrap(module.ArgumentParser, "_get_values", parsing.get_values)
