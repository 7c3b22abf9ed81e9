"""Takes the secrets out of a ledger of format 1 or 2, which held them in clear, as it is read."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import replace
from typing import Any

from tuner.record.events import DriverStarted, Event, TrialCreated, redacted
from tuner.secrets.placeholders import Secrets, active, map_texts
from tuner.secrets.redaction import know_environment, redact

_taken: dict[str, Secrets] = {}  # by the run's location


def secrets_in_ledger(location: str) -> Secrets:
    """Returns what this process has taken out of a run's ledger. With that, it loads even if its files are gone."""
    return _taken.setdefault(location, Secrets())


class OldSecrets:
    """Takes the secrets out of events that an earlier release wrote, under the names that loading gives them today.

    Args:
        location: The run's.
    """

    def __init__(self, location: str) -> None:
        self.secrets = secrets_in_ledger(location)

    def take_from(self, event: Event) -> Event:
        """Returns the event as today's release would have recorded it."""
        if isinstance(event, DriverStarted):
            return self._take_from_driver(event)
        if isinstance(event, TrialCreated):
            for name, value in active().values.items():  # those of `runs`, which only the search file can name
                if name.startswith("runs.") and str(value) in repr(event.params):
                    self.secrets.add(name, value)
            params = self._take(event.params, f"runs.{event.name or event.trial}")
            changes = [[path, self._take(value, ".".join(map(str, ["base", *path])))] for path, value in event.changes]
            return replace(event, params=params, changes=changes)
        return redacted(event)

    def _take(self, value: Any, place: str) -> Any:
        return self.secrets.take_copies(self.secrets.take(value, place), place)

    def _take_from_options(self, dimension: dict[str, Any]) -> dict[str, Any]:
        if "options" not in dimension:
            return dimension
        return dimension | {"options": self._take(dimension["options"], f"space.{dimension['label']}")}

    def _take_from_driver(self, driver: DriverStarted) -> DriverStarted:
        know_environment()
        names = [*driver.settings.get("environment", {}).get("variables", ())]
        names += re.findall(r"\$\{envvar:(\w+)\}", driver.task)
        parts = {"base": driver.written_base, "space": driver.written_space, "command": driver.command}
        variables = {name: os.environ[name] for name in names if name in os.environ}
        written = self.secrets.take_from_search(parts, variables)
        return replace(
            driver,
            task=shlex.join(written["command"]) if driver.command else driver.task,
            command=written["command"],
            written_base=written["base"],
            written_space=written["space"],
            base=self._take(driver.base, "base"),
            space={name: self._take_from_options(dimension) for name, dimension in driver.space.items()},
            overrides={key: self._take(value, key) for key, value in driver.overrides.items()},
            settings=map_texts(driver.settings, redact),
        )
