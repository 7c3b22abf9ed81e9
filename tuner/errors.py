"""The errors that users are meant to see, each with its exit code."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MAX_LISTED = 12


@dataclass(frozen=True)
class Place:
    """Where a value was written."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Fault:
    """One thing wrong with the input. The message says what is wrong, then how to fix it."""

    place: Place
    key: str
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in (str(self.place), self.key, self.message) if part)


class TunerError(Exception):
    """An error whose message is all that the user needs, so commands print it without a traceback."""

    exit_code = 1


class InputError(TunerError, ValueError):
    """Bad input: nothing was started."""

    exit_code = 2

    def __init__(self, *faults: Fault | str) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        return "\n".join(dict.fromkeys(map(str, self.faults)))


class SearchFailed(TunerError):
    """The search started and could not finish. What it did so far is on record."""


class StorageError(SearchFailed):
    """The run's storage is full or out of reach."""


class DamagedFile(TunerError):
    """Saved state is missing, or is not what the ledger says."""

    def __init__(self, address: str, path: str) -> None:
        super().__init__(address, path)
        self.address = address
        self.path = path  # within the run

    def __str__(self) -> str:
        return f"{self.address} is missing or damaged"


class DeviceError(TunerError):
    """torch cannot compute on the device that a trial was given."""


class TaskError(TunerError):
    """The task uses the training loop in a way that cannot work."""


class ReportError(TaskError):
    """A function or a command gave no score, or gave something that is not one."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the search, which was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


def listed(names: Sequence[str]) -> str:
    """Returns the names with commas between them. Of many, it gives the first few and a count."""
    shown = ", ".join(names[:MAX_LISTED])
    return f"{shown} and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else shown


def suggest(wrong: str, names: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest name, or else lists a few."""
    known = list(dict.fromkeys(names))
    if near := difflib.get_close_matches(wrong, known, n=1, cutoff=0.5):
        return f"Did you mean {near[0]!r}?"
    if not known:
        return "There is nothing to choose from."
    return f"Choose from {listed(known)}."


def missing_metric(metric: str, names: Iterable[str]) -> TaskError:
    """Returns the error for an evaluation that gave these names, and not the objective's."""
    names = list(names)
    if not names:
        return TaskError(
            f"The metric {metric!r} is missing: the evaluation gave nothing. Return it from loss or evaluate."
        )
    return TaskError(
        f"The metric {metric!r} is missing: the evaluation gave {', '.join(names)}. {suggest(metric, names)}"
    )
