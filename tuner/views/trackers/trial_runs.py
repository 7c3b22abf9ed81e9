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
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.core.files import MediaFile, trial_folder
from tuner.core.states import TrialState
from tuner.core.tracking import RESUMES_FILE
from tuner.record.events import Evaluated, Measured
from tuner.record.run import Run
from tuner.record.values import as_json
from tuner.secrets.placeholders import Secrets, map_texts
from tuner.secrets.redaction import redact
from tuner.secrets.saved_files import MAX_TEXT_BYTES, hide_in
from tuner.storage.store import LocalStore, Store
from tuner.views.model.trials import TrialDetails
from tuner.views.trackers.journal import Batch, Cursor, Entry, Start
from tuner.views.trackers.sending import SendingTracker
from tuner.views.trackers.series import JoinedSeries, Point, Seam, Series, side_by_side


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
    restarts: int = 0  # how often scores have been wiped, in all repeats
    prefixes: dict[tuple[int, int], str] = field(default_factory=dict)  # of the series, by repeat and restarts
    new_prefixes: dict[str, str] = field(default_factory=dict)  # what `current_name` puts for each of those

    def current_name(self, name: str) -> str:
        """Returns a series' name if the latest training has the plain names, and earlier ones have a prefix."""
        prefix = max(filter(name.startswith, self.new_prefixes), key=len, default=None)
        return name if prefix is None else self.new_prefixes[prefix] + name.removeprefix(prefix)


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

    def lasting_times(self, trial: TrialRun) -> Container[float]:
        """Returns the times of a trial's points that the tool has, and that will stay in the trial's run."""
        return ()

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
        self._name_trainings(whole, entries)
        self._add_recorded_series(whole, entries)
        return whole

    def _name_trainings(self, whole: TrialRun, entries: list[Entry]) -> None:
        """Gives each of a trial's trainings its prefix. A false start gets none, unless the tool has its points."""
        if false_starts := self.journal.false_starts[whole.number]:
            held = self.lasting_times(whole)
            measured = (entry.event for entry in entries if isinstance(entry.event, Measured))
            false_starts = false_starts - {(event.repeat, event.restarts) for event in measured if event.time in held}
        trial = self.journal.state.trial(whole.number)
        for repeat in range(len(trial.repeats)):
            whole.restarts += trial.times_wiped(repeat)
            real = [count for count in range(trial.times_wiped(repeat) + 1) if (repeat, count) not in false_starts]
            prefixes = [self.journal.prefix(repeat, number) for number in range(len(real))]
            whole.prefixes |= {(repeat, count): prefix for count, prefix in zip(real, prefixes, strict=True)}
            plain = prefixes[0]
            whole.new_prefixes |= {prefix: f"{plain}earlier{number}/" for number, prefix in enumerate(prefixes, 1)}
            whole.new_prefixes[prefixes[-1]] = plain

    def _add_recorded_series(self, whole: TrialRun, entries: list[Entry]) -> None:
        has_own_steps = self.run.has_own_loop
        seen = set()
        latest: dict[int, float] = {}  # the step of each repeat's latest report
        for entry in entries:
            event = entry.event
            if not isinstance(event, Measured) or (event.repeat, event.restarts) not in whole.prefixes:
                continue
            step: float = entry.step
            is_returned = False
            if isinstance(event, Evaluated):
                has_own_steps &= float(event.at.steps).is_integer()  # MLflow's steps are whole
                step = event.at.steps if has_own_steps else step
                is_returned = event.is_returned  # which is no further step
                step = latest[event.repeat] = latest.get(event.repeat, step) if is_returned else step
            values: list[tuple[str, Any]] = [*self.journal.metrics(entry), *self.journal.files(entry)]
            recorded_prefix = self.journal.prefix(event.repeat, event.restarts)
            for recorded_name, value in values:
                name = whole.prefixes[event.repeat, event.restarts] + recorded_name.removeprefix(recorded_prefix)
                if (name, entry.step) not in seen:
                    seen.add((name, entry.step))
                    series = whole.media if isinstance(value, MediaFile) else whole.series
                    is_repeated = any((last.step, last.value) == (step, value) for last in series[name][-1:])
                    if not (is_returned and is_repeated):
                        series[name].append(Point(step, entry.time, value))

    def _add_script_runs(self, whole: TrialRun, trial: TrialDetails) -> None:
        starts = self.journal.starts[whole.number]
        if not starts:
            return
        is_running = whole.state is TrialState.RUNNING
        open_since = starts[-1].time if is_running else math.inf
        try:
            seams, runs = self._read_trial_folder(whole.number, open_since)
        except FileNotFoundError:  # a worker renames them as an attempt starts or ends
            seams, runs = self._read_trial_folder(whole.number, open_since)
        if not runs:
            if is_running and not isinstance(self.run.store, LocalStore):  # where its logs come as the attempt ends
                whole.series = self._with_logged(whole, {}, since=0)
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

        logged = self._script_series(whole, runs, seams, trial.scores)
        whole.series = self._with_logged(whole, logged, since=runs[0].started)

    def _with_logged(self, whole: TrialRun, logged: Series, since: float) -> Series:
        """Returns the record's series beside those that the code has logged since this time."""
        metric = self.journal.state.objective.metric
        return side_by_side(
            whole.series,
            logged,
            scores={prefix + metric for prefix in whole.prefixes.values()},
            best={f"{prefix}best/{metric}" for prefix in whole.prefixes.values()},
            since=since,
            is_finished=whole.state.is_finished,
        )

    def _read_trial_folder(self, number: int, open_since: float) -> tuple[list[Seam], list[ScriptRun]]:
        store = self.run.store
        sizes = store.sizes(trial_folder(number))
        files = (store.read(path).decode(errors="replace") for path in sizes if path.endswith(f"/{RESUMES_FILE}"))
        lines = (times for file in files for times in re.findall(r"^(\d+\.\d+) (\d+\.\d+)\n", file, re.MULTILINE))
        return [Seam(*map(float, times)) for times in lines], self.read_script_runs(sizes, open_since)

    def _script_series(
        self, whole: TrialRun, runs: list[ScriptRun], seams: list[Seam], scores: Container[float | None]
    ) -> Series:
        """Joins the series of a script's runs across its attempts."""
        starts = self.journal.starts[whole.number]
        is_running = whole.state is TrialState.RUNNING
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

        seam_of = {_attempt_at(seam.arrived, starts): seam for seam in seams}
        is_resuming = is_running and starts[-1].resumes_from is not None and len(starts) - 1 not in seam_of
        if is_resuming and self.journal.last_active(whole.number) <= starts[-1].time:
            pieces[-1].clear()  # its seam may yet come, and show them to be replayed

        trainings: dict[str, JoinedSeries] = defaultdict(JoinedSeries)  # by their prefixes
        for attempt, start in enumerate(starts):
            logged: Series = {}
            for name, of_runs in pieces[attempt].items():
                for count, piece in enumerate(of_runs, 1):
                    of_run = f"run{count}/" if count > 1 else ""
                    if name == self.journal.state.objective.metric:  # which folds log as well as the scores
                        is_fold = len(of_runs) > 1 and piece[0].value not in scores
                        if is_fold and is_running:
                            continue
                        of_run = f"run{count}/" if is_fold else ""
                    logged.setdefault(of_run + name, []).extend(piece)
            seam = None if start.resumes_from is None else seam_of.get(attempt, Seam(start.resumes_from, start.time))
            trainings[whole.prefixes[start.repeat, start.restarts]].add(logged, seam)
        return {prefix + name: points for prefix, joined in trainings.items() for name, points in joined.series.items()}
