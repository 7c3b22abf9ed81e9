"""A trial as one run of W&B or MLflow: what the record has, and what its script has logged to that tool itself.

Neither tool can take a point back, so a series only ever grows. A tool that has the first n points of a series is sent
the rest, which makes sending safe to repeat after any interruption.
"""

from __future__ import annotations

import math
import posixpath
import re
import shutil
import tempfile
from abc import abstractmethod
from bisect import bisect_right
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tuner.core.files import MediaFile, trial_folder
from tuner.core.states import TrialState
from tuner.record.events import Evaluated
from tuner.record.run import Run
from tuner.record.values import as_json
from tuner.secrets.placeholders import Secrets, map_texts
from tuner.secrets.redaction import redact
from tuner.secrets.saved_files import MAX_TEXT_BYTES, hide_in
from tuner.storage.store import Store
from tuner.views.model.trials import TrialDetails
from tuner.views.trackers.journal import Batch, Cursor, Entry, Start
from tuner.views.trackers.sending import SendingTracker


class Point(NamedTuple):
    """One value of a series."""

    step: float
    time: float
    value: Any  # a number, or whatever else the tool lets a script log
    is_row: bool = False  # the script gives no steps, so W&B counts the rows of all series


Series = dict[str, list[Point]]


@dataclass
class ScriptRun:
    """What a script has logged in one run of its own, which is kept in its trial's folder."""

    series: Series = field(default_factory=lambda: defaultdict(list))
    config: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # W&B's summary, or MLflow's tags
    tags: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # the path in the run's folder, by the name in the tool
    statistics: dict[str, list[str]] = field(default_factory=dict)  # for W&B's summary, by a metric's name or a glob
    started: float = 0.0
    is_nested: bool = False


@dataclass
class TrialRun(ScriptRun):
    """All that a tool is to have of a trial."""

    number: int = 0
    name: str = ""
    state: TrialState = TrialState.RUNNING
    is_best: bool = False
    ended: float = 0.0
    media: Series = field(default_factory=lambda: defaultdict(list))  # whose values are `MediaFile`s


def continued(held: list[Point], new: list[Point], kept: int | None, rows: float) -> list[Point]:
    """Returns what a later attempt adds to a series, without the points that it has only replayed.

    Args:
        held: The points of the earlier attempts.
        new: Those of the later one.
        kept: How many of the former came before the checkpoint that it started from, if it had one.
        rows: The step of W&B's first row after that checkpoint.
    """
    added = new[len(held) - (kept or 0) :]
    if new[0].is_row:
        shift = rows
    elif held and new[0].step > held[0].step:
        return [point for point in new if point.step > held[-1].step]
    elif held and added and kept is not None and len({point.step for point in held + new}) > 1:
        shift = held[-1].step + 1 - added[0].step  # the script counts from the start again
    else:
        return added
    return [point._replace(step=point.step + shift) for point in added]


def on_logged_steps(series: Series, logged: Series) -> Series:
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


def _attempt_at(time: float, starts: list[Start]) -> int:
    return max(0, bisect_right(starts, time, key=lambda start: start.time) - 1)


def _set_apart(runs: list[ScriptRun], starts: list[Start]) -> None:
    """Puts `run2/` before all names in a nested run, and before those that would replace an earlier run's."""
    by_attempt: dict[int, list[ScriptRun]] = defaultdict(list)
    for run in runs:
        earlier = by_attempt[_attempt_at(run.started, starts)]
        earlier.append(run)
        prefix = f"run{len(earlier)}/"
        if run.is_nested:
            run.series = {prefix + name: points for name, points in run.series.items()}
        for part in ("config", "facts", "files"):
            taken = ChainMap(*(getattr(other, part) for other in earlier[:-1]))
            renamed = {}
            for name, value in getattr(run, part).items():
                is_media = name.startswith("media/")  # W&B names these by their content, and its rows refer to them
                is_apart = run.is_nested or (taken.get(name, value) != value and not is_media)
                renamed[prefix + name if is_apart else name] = value
            setattr(run, part, renamed)


def _without_secrets(value: Any) -> Any:
    return map_texts(Secrets().take(value, "script"), redact)


@contextmanager
def file_to_send(store: Store, path: str) -> Iterator[Path]:
    """Yields a trial's file under its own name, without secrets. A worker that was killed may have left some in it."""
    with store.reading(path) as file, tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, posixpath.basename(path))
        if file.stat().st_size > MAX_TEXT_BYTES:
            copy.symlink_to(file.absolute())
        else:
            shutil.copyfile(file, copy)
            hide_in(Path(folder))
        yield copy


class TrialRunTracker(SendingTracker):
    """A tracker that is given each trial whole whenever it has changed, and works out what is new."""

    def __init__(self, run: Run, settings: Any) -> None:
        super().__init__(run, settings)
        self._best: int | None = None
        self._shown_running: set[int] = set()

    @abstractmethod
    def read_script_runs(self, sizes: dict[str, int], open_since: float) -> list[ScriptRun]:
        """Returns the script's own runs, in the order in which they started.

        Args:
            sizes: The trial's files.
            open_since: The start of the attempt that is running, or infinity.
        """

    @abstractmethod
    def prepare(self, trial: TrialRun) -> None:
        """Makes a trial ready for `send`."""

    def pending(self, *, is_last: bool) -> list[Batch]:
        """A trial also changes without a new entry: its script logs, or another trial wins."""
        if self._is_time_to_send:
            changed = set(self._shown_running)
            if self._best != self.journal.winner:
                changed |= {number for number in (self._best, self.journal.winner) if number is not None}
                self._best = self.journal.winner
            for number in changed:
                self.delivered[number] = Cursor()
        if self.has_stopped:
            self.journal.state.pause_running("interrupted")  # what a killed driver has left
        return super().pending(is_last=is_last)

    def due(self, batches: list[Batch]) -> list[Batch]:
        return batches if self._is_time_to_send else []

    def deliver(self, trial: TrialDetails, batch: Batch) -> None:
        whole = self._from_record(trial, self.journal.entries(Batch(batch.trial, Cursor(), batch.end)))
        if self.run.has_own_loop:
            self._add_script_runs(whole, trial)
        self.prepare(whole)
        self._shown_running.discard(whole.number)
        if whole.state is TrialState.RUNNING:
            self._shown_running.add(whole.number)

    def _from_record(self, trial: TrialDetails, entries: list[Entry]) -> TrialRun:
        row = trial.row
        facts = {
            "search": self.run.name,
            "trial": row.number,
            "state": str(row.state),
            "reason": row.reason or str(row.state),
            "score": row.score,
            "seed": trial.repeats[0].seed,
            "trainable_parameters": trial.trainable_parameters,
            "traceback": trial.traceback,
        }
        whole = TrialRun(
            number=row.number,
            name=f"{self.run.name}: {row.label}",
            state=row.state,
            is_best=row.number == self.journal.winner,
            started=trial.created_at,
            ended=self.journal.last_active(row.number),
            config=as_json(self.journal.config(trial.config, trial.loop, row.params)),
            facts={key: value for key, value in facts.items() if value is not None},
        )
        has_own_steps = self.run.has_own_loop
        seen = set()
        latest: dict[int, float] = {}  # the step of each repeat's latest report
        for entry in entries:
            step: float = entry.step
            is_returned = False
            if isinstance(event := entry.event, Evaluated):
                has_own_steps &= float(event.at.steps).is_integer()  # MLflow's steps are whole
                step = event.at.steps if has_own_steps else step
                is_returned = event.is_returned  # which is no further step
                step = latest[event.repeat] = latest.get(event.repeat, step) if is_returned else step
            values: list[tuple[str, Any]] = [*self.journal.metrics(entry), *self.journal.files(entry)]
            for name, value in values:
                if (name, entry.step) not in seen:
                    seen.add((name, entry.step))
                    series = whole.media if isinstance(value, MediaFile) else whole.series
                    is_repeated = any((last.step, last.value) == (step, value) for last in series[name][-1:])
                    if not (is_returned and is_repeated):
                        series[name].append(Point(step, entry.time, value))
        return whole

    def _add_script_runs(self, whole: TrialRun, trial: TrialDetails) -> None:
        starts = self.journal.starts[whole.number]
        if not starts:
            return
        is_running = whole.state is TrialState.RUNNING
        open_since = starts[-1].time if is_running else math.inf
        folder = trial_folder(whole.number)
        try:
            runs = self.read_script_runs(self.run.store.sizes(folder), open_since)
        except FileNotFoundError:  # a worker renames them as an attempt starts or ends
            runs = self.read_script_runs(self.run.store.sizes(folder), open_since)
        if not runs:
            return
        for run in runs:
            run.config, run.facts = _without_secrets(as_json(run.config)), _without_secrets(run.facts)
        _set_apart(runs, starts)
        for run in reversed(runs):  # the record goes first, and then the latest attempt
            whole.config = run.config | whole.config
            whole.facts = run.facts | whole.facts
            whole.statistics = run.statistics | whole.statistics
            whole.tags = sorted({*whole.tags, *map(redact, run.tags)})
            if not is_running:  # until then, they may be half written
                whole.files = run.files | whole.files

        logged = self._script_series(runs, trial, is_running=is_running)
        metric = self.journal.state.objective.metric
        names = {start.prefix + metric for start in starts}
        whole.series = on_logged_steps(whole.series, {name: logged.pop(name, []) for name in names})
        # The record has every score, but of other metrics only the values that came with one. So the longer series is
        # taken, which is known once the attempt is over.
        if is_running:
            whole.series = {name: points for name, points in whole.series.items() if f"/{name}".endswith(f"/{metric}")}
        for name, points in logged.items():
            plain = re.sub(r"\brun\d+/", "", name)  # under which the worker has heard a further run's values
            heard = {point.value for point in whole.series.get(plain, ())}
            numbers = {point.value for point in points if isinstance(point.value, int | float)}
            if plain not in {name, *names} and heard <= numbers:
                whole.series.pop(plain, None)
        for name, points in logged.items():
            if len(points) >= len(whole.series.get(name, ())):
                whole.series[name] = points

    def _script_series(self, runs: list[ScriptRun], trial: TrialDetails, *, is_running: bool) -> Series:
        """Joins the series of a script's runs across its attempts."""
        starts = self.journal.starts[trial.row.number]
        pieces: list[dict[str, list[list[Point]]]] = [defaultdict(list) for _ in starts]  # by name, one for each run
        for run in runs:
            for name, points in run.series.items():
                by_attempt = defaultdict(list)
                for point in points:
                    if not isinstance(point.value, int | float):
                        point = point._replace(value=_without_secrets({name: point.value})[name])
                    by_attempt[_attempt_at(point.time, starts)].append(point)
                for attempt, piece in by_attempt.items():
                    pieces[attempt][name].append(piece)

        series: Series = defaultdict(list)
        times: dict[str, list[float]] = defaultdict(list)  # of the points that lead to where training stands
        for attempt, start in enumerate(starts):
            counts = {key: bisect_right(times[key][: len(series[key])], start.resumes_from or 0) for key in times}
            lasts = (series[key][count - 1] for key, count in counts.items() if count and key.startswith(start.prefix))
            rows = max((point.step + 1 for point in lasts if point.is_row), default=0)
            of_names = pieces[attempt]
            numbered = [(name, *run) for name in of_names for run in enumerate(of_names[name], 1)]
            for name, count, piece in numbered:
                of_run = f"run{count}/" if count > 1 else ""
                if name == self.journal.state.objective.metric:  # which a script's folds log as well as its scores
                    is_fold = len(of_names[name]) > 1 and piece[0].value not in trial.scores
                    if is_fold and is_running:
                        continue
                    of_run = f"run{count}/" if is_fold else ""
                key = start.prefix + of_run + name
                kept = None if start.resumes_from is None else counts.get(key, 0)
                series[key] += continued(series[key], piece, kept, rows)
                times[key][kept or 0 :] = [point.time for point in piece]
        return series
