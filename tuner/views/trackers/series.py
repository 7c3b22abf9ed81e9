"""A series of points, how the attempts of a trial join into one, and how the code's own go beside the record's."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Set
from contextlib import suppress
from typing import Any, NamedTuple


class Point(NamedTuple):
    """One value of a series."""

    step: float
    time: float
    value: Any  # a number, or whatever else the tool lets a script log
    is_row: bool = False  # the script gives no steps, so W&B counts the rows of all series


Series = dict[str, list[Point]]
LOGGED = "_logged"  # after the name of a series of the code's, if the record has that name


class Seam(NamedTuple):
    """The two times at which an attempt, and the one whose checkpoint it resumes from, were at the same place."""

    left: float
    arrived: float


def continued(held: list[Point], new: list[Point], kept: int | None, rows: float) -> list[Point]:
    """Returns what a later attempt adds to a series, without the points that it has only replayed.

    Args:
        held: The points of the earlier attempts.
        new: Those of the later one.
        kept: How many of the former came before the checkpoint that it started from, if it had one.
        rows: What to add to the later attempt's steps, if those are W&B's count of its rows.
    """
    added = new[len(held) - (kept or 0) :]
    if new[0].is_row:
        shift = rows
    elif held and new[0].step > held[0].step:
        last = held[-1].step
        replayed = sum(point.step == last for point in held[kept or 0 :])  # a step may have several points
        return [point for point in new if point.step == last][replayed:] + [point for point in new if point.step > last]
    elif held and added and kept is not None and len({point.step for point in held + new}) > 1:
        shift = held[-1].step + 1 - added[0].step  # the script counts from the start again
    else:
        return added
    return [point._replace(step=point.step + shift) for point in added]


class JoinedSeries:
    """The series that the code has logged in one training, with each point once however many attempts that took."""

    def __init__(self) -> None:
        self.series: Series = {}
        self._times: dict[str, list[float]] = {}  # of the points that lead to where training stands

    def add(self, logged: Series, seam: Seam | None) -> None:
        """Takes what the next attempt has logged. Without a seam, that has started from the beginning."""
        for times in self._times.values():
            del times[bisect_right(times, seam.left) if seam else 0 :]
        kept = {name: self.series[name][: len(times)] for name, times in self._times.items()}
        arrived = seam.arrived if seam else 0
        setup = {name: [point for point in points if point.time <= arrived] for name, points in logged.items()}
        rows = max(0, _count_rows(kept) - _count_rows(setup))
        for name, points in logged.items():
            count = len(kept.get(name, ()))
            if new := points[min(len(setup[name]), count) :]:  # the code before the loop has run again
                held = self.series.setdefault(name, [])
                held += continued(held, new, count if seam else None, rows)
                self._times.setdefault(name, []).extend(point.time for point in new)


def _count_rows(series: Series) -> float:
    return max((point.step + 1 for points in series.values() for point in points[-1:] if point.is_row), default=0)


def _on_logged_steps(series: Series, logged: Series) -> Series:
    """Moves the record's points to the steps that their scores have in the script's own log, where those are further.

    The record counts the reports of a script that gives no steps, whereas W&B counts all of its rows.
    """
    steps = {}  # by the time and the step of a report
    for name, points in logged.items():
        values, position = [point.value for point in points], 0
        for score in series.get(name, ()):
            with suppress(ValueError):
                position = values.index(score.value, position) + 1
                steps[score.time, score.step] = max(score.step, points[position - 1].step)
    moved: Series = defaultdict(list)
    for name, points in series.items():
        moved[name] = [point._replace(step=steps.get((point.time, point.step), point.step)) for point in points]
    return moved


def _has_nothing_more(points: list[Point], others: list[Point]) -> bool:
    numbers = {other.value for other in others if isinstance(other.value, int | float)}
    return all(isinstance(point.value, int | float) and point.value in numbers for point in points)


def side_by_side(
    recorded: Series, logged: Series, *, scores: Set[str], best: Set[str], since: float, is_finished: bool
) -> Series:
    """Returns the series of both sources. No name changes its source later, since a point cannot be taken back.

    A name is the code's, unless it is the score's or the record had it before the code began to log. What one source
    has under a name of the other's waits for the trial's end, when it is known whether that adds anything.

    Args:
        recorded: The series of the trial's reports.
        logged: Those that its code has logged itself.
        scores: The names of the score.
        best: Those of the best score so far.
        since: When the code opened its first run.
        is_finished: Whether the trial has ended for good.
    """
    recorded = _on_logged_steps(recorded, {name: logged.get(name, []) for name in scores})
    taken = {*scores, *best, *(name for name, points in recorded.items() if points and points[0].time < since)}
    series = {name: points for name, points in recorded.items() if is_finished or name in taken}
    for name, points in logged.items():
        plain = re.sub(r"\brun\d+/", "", name)  # under which the worker has heard a further run's values
        if plain not in taken and plain not in logged and _has_nothing_more(series.get(plain, []), points):
            series.pop(plain, None)
        if name not in taken:
            series[name] = points
        elif is_finished and not _has_nothing_more(points, recorded.get(name, [])):
            series[name + LOGGED] = points
    return series
