"""Tells the hooks in a command's Python which values it passes, and learns what its parsers have made of them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tuner.runners.command.startup.tuner_connection import (
    DROPPED,
    FINDINGS_FILE,
    PASSED_FILE,
    PASSED_VARIABLE,
    REFUSED,
    TAKEN,
)
from tuner.spec.commands.macros import SPELLING_FILE, PassedValue


class ParsedValues:
    """What becomes of the values that one attempt passes as options.

    Args:
        values: The values.
        folder: An empty folder, through which the hooks are told and answer.

    Attributes:
        variables: What the command's environment needs.
    """

    def __init__(self, values: Sequence[PassedValue], folder: Path) -> None:
        self._values = values
        self._findings = folder / FINDINGS_FILE
        self._findings.touch()
        fields = [asdict(passed) | {"text": str(passed.value)} for passed in values]
        (folder / PASSED_FILE).write_text(json.dumps(fields, default=str), "utf-8")
        self.variables = {PASSED_VARIABLE: str(folder)}

    def refusal(self) -> str | None:
        """Returns why a parser could not be given a value, with the fix."""
        return next((str(reason) for _, reason in self._found(REFUSED)), None)

    def dropped(self) -> list[PassedValue]:
        """Returns the values that a parser did not know, and that nothing has taken."""
        numbers = dict(self._found(DROPPED)).keys() - dict(self._found(TAKEN)).keys()
        return [self._values[number] for number in sorted(numbers)]

    def keep_spelling(self, inputs: Path) -> None:
        """Keeps the spellings that the hooks have changed, since the command that repeats the trial has no hooks."""
        spelt = {number: arguments for number, arguments in self._found(TAKEN) if arguments is not None}
        changed = {number: words for number, words in spelt.items() if words != self._values[number].arguments}
        if changed:
            (inputs / SPELLING_FILE).write_text(json.dumps(changed), "utf-8")
        elif spelt:  # the script may have changed since an earlier attempt
            (inputs / SPELLING_FILE).unlink(missing_ok=True)

    def _found(self, wanted: str) -> list[tuple[int, object]]:
        lines = map(json.loads, self._findings.read_bytes().splitlines())
        return [(number, detail) for number, finding, detail in lines if finding == wanted]
