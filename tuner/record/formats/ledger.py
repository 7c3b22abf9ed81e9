"""Gives the events of formats 1 and 2 the fields that say today what those releases did."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from tuner.record.events import AttemptStarted, DriverStarted, Event
from tuner.record.formats.secrets import OldSecrets


def _arguments_of(command: list[str]) -> dict[str, Any]:
    """Returns how a command got its values: only the trial's own, and each spelt as Python spells it."""
    macros = re.findall(r"\$\{([^{}]+)\}", " ".join(command))
    return {
        "parser": {"overrides": "python", "options": {}, "is_sweep": False},
        "named_paths": [""] if "config_file" in macros else macros,
        "passes_base_values": False,
    }


class LedgerUpgrade:
    """Takes a ledger's events in order. A resumed run has parts of several formats, each begun by its driver.

    Args:
        location: The run's folder or URI.
    """

    def __init__(self, location: str) -> None:
        self._secrets = OldSecrets(location)
        self._old_driver: DriverStarted | None = None

    def upgraded(self, event: Event, line: dict[str, Any]) -> Event:
        """Returns the event, which was decoded from this line, as today's release would have recorded it."""
        if isinstance(event, DriverStarted):
            self._old_driver = None if "arguments" in line else event
        if self._old_driver is None:
            return event
        event = self._secrets.take_from(event)
        match event:
            case DriverStarted(command=command) if command:
                return replace(event, arguments=_arguments_of(command), is_source_python_only=True)
            case AttemptStarted() if self._old_driver.command:
                return replace(event, leaves_loose_model=True)
        return event
