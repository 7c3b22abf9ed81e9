"""The values that a command passes as options, and what the script's parsers have made of them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from tuner_connection import FINDINGS_FILE, PASSED_FILE, PASSED_VARIABLE, REFUSED, TAKEN


class Passed(NamedTuple):
    """One value.

    Attributes:
        number: Its place among the command's values.
        key: Its key in the config.
        flag: The option that it is meant for.
        value: The value, as JSON keeps it.
        text: What `str` makes of it.
        arguments: What the command has for it, which is nothing for a flag that is left out.
    """

    number: int
    key: str
    flag: str
    value: Any
    text: str
    arguments: list[str]

    def names(self, name: str) -> bool:
        """Returns whether it is meant for this option or destination, with either hyphens or underscores."""
        return name.lstrip("-").replace("-", "_") == self.flag.lstrip("-").replace("-", "_")

    def flag_among(self, flags: Iterable[str]) -> str:
        """Returns the nearest of an option's names."""
        return max(flags, key=lambda flag: (flag == self.flag, self.names(flag), len(flag)))

    def position(self, arguments: list[str]) -> int | None:
        """Returns where its arguments begin among others, or None. A value without any is at the start."""
        starts = range(len(arguments) + 1)
        return next((at for at in starts if arguments[at : at + len(self.arguments)] == self.arguments), None)

    def joined(self, flag: str, text: str) -> list[str]:
        """Returns the arguments for an option with one value, as two if the command has them so."""
        if self.arguments == [flag, text] and not text.startswith("-"):
            return self.arguments
        return [f"{flag}={text}"]

    def respell(self, arguments: list[str], spelt: list[str]) -> None:
        """Puts another spelling in the place of its own, and notes that for the command that repeats the trial."""
        start = self.position(arguments) or 0
        arguments[start : start + len(self.arguments)] = spelt
        self.note(TAKEN, spelt)

    def note(self, finding: str, detail: Any = None) -> None:
        """Tells the worker what has become of it."""
        path = os.path.join(os.environ.get(PASSED_VARIABLE, os.devnull), FINDINGS_FILE)
        with suppress(OSError), open(path, "a", encoding="utf-8") as file:  # the trial may be over
            file.write(json.dumps([self.number, finding, detail]) + "\n")

    def refuse(self, problem: str) -> NoReturn:
        """Ends the script before it trains with another value."""
        reason = f"the script cannot be given {self.key}={json.dumps(self.value):.80}: {problem}"
        self.note(REFUSED, reason)
        raise SystemExit(reason)


def passed_values() -> list[Passed]:
    """Returns the trial's values. There are none outside a trial, or on another machine."""
    try:
        with open(os.path.join(os.environ[PASSED_VARIABLE], PASSED_FILE), encoding="utf-8") as file:
            return [Passed(number, **fields) for number, fields in enumerate(json.load(file))]
    except (KeyError, OSError):
        return []
