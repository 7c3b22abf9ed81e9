"""Numbers, values and users' text as short, harmless text, for every view of a run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tuner.core.states import TrialState

if TYPE_CHECKING:
    from tuner.record.events import RungsChanged
    from tuner.record.trials import TrialRecord

MAX_PLAIN_NUMBER = 1e9  # larger ones are written with an exponent
MAX_LISTED = 12  # of any list that users are shown; the rest are counted
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Returns the text with its control characters spelt out, so that a name or an error cannot steer a terminal."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], str(text))


def one_line(text: object, most: int = 200) -> str:
    """Returns the text as one printable line of at most `most` characters."""
    line = " ".join(printable(text).split())
    if len(line) > most:
        return line[: most - 3] + "..."
    return line


def number_text(number: float, digits: int) -> str:
    """Returns a number with this many significant digits, or with all those before its point.

    Example:
        >>> number_text(0.012345, 2), number_text(143.2, 2)
        ('0.012', '143')
    """
    text = f"{number:.{digits}g}"
    if "e+" in text and abs(number) < MAX_PLAIN_NUMBER:
        return f"{number:.0f}"
    return text


def value_text(value: Any) -> str:
    """Returns a value of a config in a few characters."""
    if value is None:
        return "null"
    if isinstance(value, float):
        return number_text(value, 4)
    return one_line(value, 60)


def score_text(score: float | None, spread: float | None = None) -> str:
    """Returns a score, with its standard deviation over repeats if it has one."""
    if score is None:
        return "-"
    if spread is None:
        return number_text(score, 5)
    return f"{number_text(score, 5)} ± {number_text(spread, 2)}"


def without_empty_groups(params: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out each `{}` that only makes room for the keys under it, as a sweep's nested parameters have."""
    groups = {key.partition(".")[0] for key in params if "." in key}
    return {key: value for key, value in params.items() if key not in groups or value != {}}


def params_text(params: Mapping[str, Any]) -> str:
    """Returns values as `lr=0.01 depth=3`."""
    return " ".join(f"{one_line(key)}={value_text(value)}" for key, value in without_empty_groups(params).items())


def duration_text(seconds: float) -> str:
    """Returns a time in seconds, minutes or hours."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def size_text(size: float) -> str:
    """Returns a number of bytes in the units of `keep.disk`, as in `1.25 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if round(size) < 1000:
            return f"{number_text(size, 3)} {unit}"
        size /= 1000
    return f"{number_text(size, 3)} TB"


def counted(count: float, noun: str) -> str:
    """Returns a count with its noun, as in `1 trial` or `1,200 trials`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,.0f} {noun}s"


def listed(words: Sequence[str]) -> str:
    """Returns words as `a, b and c`."""
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def first_few(items: Sequence[object]) -> str:
    """Returns items as `a, b, c`, with a count in the place of all but the first few."""
    text = ", ".join(map(str, items[:MAX_LISTED]))
    if len(items) > MAX_LISTED:
        return f"{text} and {len(items) - MAX_LISTED:,} more"
    return text


def numbers_text(numbers: Sequence[int]) -> str:
    """Returns the numbers of trials as `1, 4 and 7`, or the first few of many."""
    if len(numbers) > MAX_LISTED:
        return first_few(numbers)
    return listed([str(number) for number in numbers])


def counts_text(counts: Mapping[TrialState, int]) -> str:
    """Returns the number of trials, and how many of them are in each state."""
    total = counted(sum(counts.values()), "trial")
    if by_state := [f"{counts[state]} {state}" for state in TrialState if counts.get(state)]:
        return f"{total} ({', '.join(by_state)})"
    return total


def rungs_text(changed: RungsChanged) -> str:
    """Returns what halving does, now that finished curves have shown whether early ranks hold."""
    if not changed.dropped:
        return "Early ranks have held in the latest finished trials, so halving judges at every rung again."
    dropped, kept = (listed([f"{share:.0%}" for share in shares]) for shares in (changed.dropped, changed.kept))
    found = f"Early ranks mislead: the order of trials at {dropped} of training did not hold to the end."
    if changed.kept:
        return f"{found} Halving now judges only at {kept}."
    return f"{found} Halving has stopped pruning."


def trained_text(trial: TrialRecord) -> str:
    """Returns how far the trial has come: as a share of its length, or in reports if it has none."""
    if trial.is_open_ended:
        return counted(trial.report_count, "report")
    return f"{trial.progress:.0%}"
