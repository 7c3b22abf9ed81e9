"""A trial as one run of W&B or MLflow: what the record has, and what its script has logged to that tool itself.

Neither tool can take a point back, so a series only ever grows. A tool that has the first n points of a series is sent
the rest, which makes sending safe to repeat after any interruption.
"""

from __future__ import annotations

import posixpath
import shutil
import tempfile
from abc import abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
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
from tuner.views.trackers.journal import Batch, Cursor, Entry
from tuner.views.trackers.sending import SendingTracker


class Point(NamedTuple):
    """One value of a series."""

    step: float
    time: float
    value: Any  # a number, or whatever else the tool lets a script log


Series = dict[str, list[Point]]


@dataclass
class ScriptRun:
    """What a script has logged in one run of its own, which is kept in its trial's folder."""

    series: Series = field(default_factory=lambda: defaultdict(list))
    config: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # W&B's summary, or MLflow's tags
    tags: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # the path in the run's folder, by the name in the tool


@dataclass
class TrialRun(ScriptRun):
    """All that a tool is to have of a trial."""

    number: int = 0
    name: str = ""
    state: TrialState = TrialState.RUNNING
    is_best: bool = False
    started: float = 0.0
    ended: float = 0.0
    media: Series = field(default_factory=lambda: defaultdict(list))  # whose values are `MediaFile`s


def continued(held: list[Point], new: list[Point], *, is_resumed: bool) -> list[Point]:
    """Returns what a later attempt adds to a series, without the points that it has only replayed.

    Args:
        held: The points of the earlier attempts.
        new: Those of the later one.
        is_resumed: Whether it started from a checkpoint.
    """
    if not held:
        return new
    if new[0].step > held[0].step:
        return [point for point in new if point.step > held[-1].step]
    if not is_resumed:
        return new[len(held) :]
    # The script gives no steps, so the tool has counted from the start again, or has not counted at all.
    shift = held[-1].step + 1 - new[0].step if any(point.step != new[0].step for point in held + new) else 0
    return [point._replace(step=point.step + shift) for point in new]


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
    def read_script_runs(self, sizes: dict[str, int]) -> list[ScriptRun]:
        """Returns the script's own runs among a trial's files, in the order in which they started."""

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
            config=as_json({"loop": {key: value for key, value in trial.loop.items() if value}, **trial.config}),
            facts={key: value for key, value in facts.items() if value is not None},
        )
        has_own_steps = self.run.has_own_loop
        seen = set()
        for entry in entries:
            step: float = entry.step
            if has_own_steps and isinstance(entry.event, Evaluated):
                has_own_steps = float(entry.event.at.steps).is_integer()  # MLflow's steps are whole
                step = entry.event.at.steps if has_own_steps else step
            values: list[tuple[str, Any]] = [*self.journal.metrics(entry), *self.journal.files(entry)]
            for name, value in values:
                if (name, entry.step) not in seen:
                    seen.add((name, entry.step))
                    series = whole.media if isinstance(value, MediaFile) else whole.series
                    series[name].append(Point(step, entry.time, value))
        return whole

    def _add_script_runs(self, whole: TrialRun, trial: TrialDetails) -> None:
        folder = trial_folder(whole.number)
        try:
            runs = self.read_script_runs(self.run.store.sizes(folder))
        except FileNotFoundError:  # a worker renames them as an attempt starts or ends
            runs = self.read_script_runs(self.run.store.sizes(folder))
        if not runs:
            return
        is_running = whole.state is TrialState.RUNNING
        for run in reversed(runs):  # the record goes first, and then the latest run
            whole.config = _without_secrets(as_json(run.config)) | whole.config
            whole.facts = _without_secrets(run.facts) | whole.facts
            whole.tags = sorted({*whole.tags, *map(redact, run.tags)})
            if not is_running:  # until then, they may be half written
                whole.files = run.files | whole.files

        # The record has every score, but of other metrics only the values that came with one. And the script's own log
        # loses its end to a kill. So the longer series is taken, which is known once the attempt is over.
        if is_running:
            metric = self.journal.state.objective.metric
            whole.series = {name: points for name, points in whole.series.items() if f"/{name}".endswith(f"/{metric}")}
        for name, points in self._script_series(runs, trial, is_running=is_running).items():
            if len(points) > len(whole.series.get(name, ())):
                whole.series[name] = points

    def _script_series(self, runs: list[ScriptRun], trial: TrialDetails, *, is_running: bool) -> Series:
        """Joins the series of a script's runs across its attempts. The scores are left to the record."""
        starts = self.journal.starts[trial.row.number]
        if not starts:
            return {}
        times = [start.time for start in starts]
        pieces: dict[tuple[int, str], list[list[Point]]] = defaultdict(list)  # by attempt and name, one for each run
        for run in runs:
            for name, points in run.series.items():
                by_attempt = defaultdict(list)
                for point in points:
                    if not isinstance(point.value, int | float):
                        point = point._replace(value=_without_secrets({name: point.value})[name])
                    by_attempt[max(0, bisect_right(times, point.time) - 1)].append(point)
                for attempt, piece in by_attempt.items():
                    pieces[attempt, name].append(piece)

        series: Series = defaultdict(list)
        for (attempt, name), of_runs in sorted(pieces.items()):
            start = starts[attempt]
            is_metric = name == self.journal.state.objective.metric
            for count, piece in enumerate(of_runs, 1):
                # Under the metric's name, only the runs of a script's folds have anything to add.
                if is_metric and (is_running or len(of_runs) == 1 or piece[0].value in trial.scores):
                    continue
                of_run = f"run{count}/" if is_metric or count > 1 else ""
                held = series[start.prefix + of_run + name]
                held += continued(held, piece, is_resumed=start.is_resumed)
        return series
