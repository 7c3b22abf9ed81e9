"""Explains a command that failed, or that ended without a score."""

from __future__ import annotations

import errno
import re
import signal
from collections.abc import Sequence

from tuner.core.decisions import Outcome
from tuner.core.series import Series
from tuner.core.states import Cause, TrialState
from tuner.errors import suggest
from tuner.runners.command.startup.tuner_connection import HYDRA_MAIN
from tuner.runners.failures import FULL_DISK_TEXT, MAX_TRACEBACK_LENGTH, outcome_of
from tuner.spec.settings.blocks import Objective

SHOWN_LINES = 30
MAX_NAMES = 30
SHELL_SIGNAL_OFFSET = 128  # a shell exits with this plus the signal that ended its child
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_ERROR_LINE = re.compile(r"\w(?:Error|Exception)\b|\b(?i:error|fatal):|(?i:out of memory)|bad_alloc")
_WRAPPER_ERROR = re.compile(r"ChildFailedError|CalledProcessError")  # these only say that another process failed
_NO_MEMORY = re.compile(r"MemoryError|bad_alloc|Cannot allocate memory|ResourceExhaustedError")


def _shown(last_lines: Sequence[str]) -> str:
    return "\n".join(last_lines[-SHOWN_LINES:])[-MAX_TRACEBACK_LENGTH:]


def _error_line(last_lines: Sequence[str]) -> str:
    """Returns the line that says most about a failure. W&B, Hydra and launchers print more after the traceback."""
    for line in reversed(last_lines):
        if _ERROR_LINE.search(line) and not _WRAPPER_ERROR.search(line):
            return line.strip()
    return "".join(last_lines[-1:]).strip()


def failure(exit_code: int, last_lines: Sequence[str], *, is_disk_full: bool = False) -> Outcome:
    """Returns the outcome of a command that exited with an error, or that a signal ended."""
    reason = f"exit code {exit_code}"
    cause = Cause.EXCEPTION
    if exit_code < 0:
        reason = f"it was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    if FULL_DISK_TEXT.search("\n".join(last_lines[-SHOWN_LINES:])) or is_disk_full or exit_code == -signal.SIGXFSZ:
        return outcome_of(OSError(errno.ENOSPC, reason))

    signal_number = max(-exit_code, exit_code - SHELL_SIGNAL_OFFSET)
    if signal_number in _FROM_OUTSIDE:
        cause = Cause.TRANSIENT
        if signal_number == signal.SIGKILL:
            reason += ", as when the system runs out of memory"
    elif line := _error_line(last_lines):
        reason = f"{reason}: {line}"
        cause = outcome_of(RuntimeError(line)).cause or cause
        if cause is Cause.OUT_OF_MEMORY or _NO_MEMORY.search(line):
            reason = f"out of memory: {reason}"
            cause = Cause.OUT_OF_MEMORY
    return Outcome(TrialState.FAILED, reason, cause, f"{_shown(last_lines)}\nThe command failed: {reason}".lstrip())


def terminated() -> Outcome:
    """Returns the outcome of a command that exited with 0 on a SIGTERM from outside."""
    return Outcome(TrialState.FAILED, "it was told to end by a SIGTERM from outside the search", Cause.TRANSIENT)


def no_score(objective: Objective, chosen: Series | None, names: Sequence[str], last_lines: Sequence[str]) -> Outcome:
    """Returns the outcome of a command that exited normally, and never gave the objective."""
    reason = f"The command ended without giving the metric {objective.metric!r}."
    names = list(dict.fromkeys(names))
    if chosen:
        reason = f"The command ended without giving the run's series, `{chosen.name}`, as in: {chosen.sample}"
    elif objective.pattern:
        reason += " No line has a number where objective.pattern has its group."
    if names and not chosen:
        reason += f" It gave {', '.join(names[:MAX_NAMES])}."
        if (nearest := suggest(objective.metric, names)).endswith("?"):
            reason += f" {nearest}"
    fix = f"Print a line like `{objective.metric}=0.5`, change objective.metric, or set objective.pattern."
    fix += " A log file is read only under the working directory or ${trial_dir}."
    if objective.series == HYDRA_MAIN:
        fix = (
            "Return a number for each objective from the function under @hydra.main. "
            "A tuple or a list, even of one number, gives return_value_0 and so on, and suits several objectives. "
            "For a score that is printed or logged, name it in objective.metric, and remove objective.series."
        )
    output = "It printed nothing."
    if last_lines:
        output = f"Its last lines:\n{_shown(last_lines)}"
    return Outcome(TrialState.FAILED, reason, Cause.BAD_REPORT, f"{output}\n\n{reason}\n{fix}")


def cannot_start(error: OSError) -> Outcome:
    """Returns the outcome of a command whose program could not be started."""
    fix = "Check its path, and that it is installed on every node."
    if isinstance(error, PermissionError):
        fix = "Make it executable, or put its interpreter first, as in `python train.py`."
    reason = f"The command cannot start {error.filename!r}: {error.strerror}. {fix}"
    return Outcome(TrialState.FAILED, reason, Cause.BAD_REPORT)
