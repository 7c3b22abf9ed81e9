"""Each trial's events in order, as trackers want them: no step twice, whatever was replayed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from tuner.core.files import MediaFile
from tuner.core.progress import START, Progress
from tuner.core.states import AttemptKind, SearchState
from tuner.record import events
from tuner.record.ledger.segments import CURVES, LedgerReader
from tuner.record.state import RunState
from tuner.record.trials import KeptFile
from tuner.record.values import dotted, walk, with_changes
from tuner.spec.settings.checks import OWN_LOOP_KEYS
from tuner.storage.store import Store

T = TypeVar("T")

_GROUPS = {events.Logged: "train/", events.FinalEvaluated: "final/"}
# Comet's archives are named by how many of a trial's entries they hold, so this list can never change.
_TRACKED = (
    events.TrialCreated,
    events.ModelBuilt,
    events.EvaluatedBefore,
    events.Evaluated,
    events.SnapshotSaved,
    events.FinalEvaluated,
    events.StateChanged,
    events.Restarted,
)


class Cursor(NamedTuple):
    """A place in a trial's entries, as a count of its events and of its lines in the training log."""

    events: int = 0
    logs: int = 0


@dataclass(frozen=True, order=True)
class Batch:
    """The entries of one trial from `start` up to `end`."""

    trial: int
    start: Cursor
    end: Cursor


@dataclass(frozen=True)
class Entry:
    """An event, with what the run knew of its trial at that moment."""

    event: events.Event
    at: Progress = START
    score: float | None = None  # the repeat's after an evaluation, and the trial's after an ending
    weights: KeptFile | None = None  # the winner's, at the end of the search

    @property
    def time(self) -> float:
        return self.event.time

    @property
    def step(self) -> int:
        """The updates made so far, or the reports of a trial that counts no updates."""
        return int(self.at.steps or self.at.epochs)


class Start(NamedTuple):
    """The start of an attempt to train."""

    time: float
    repeat: int
    restarts: int  # of the training that it has turned out to belong to
    resumes_from: float | None  # the time of the report whose checkpoint it was given


class Journal:
    """Follows a run's ledgers, and sorts their events by trial.

    Args:
        store: The run's folder.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.state = RunState()
        self.events: dict[int, list[Entry]] = defaultdict(list)
        self.logs: dict[int, list[Entry]] = defaultdict(list)
        self.last_ending: Entry | None = None  # a search that is resumed or extended ends several times
        self.winners: set[int] = set()  # at each of those endings
        self.winner: int | None = None  # when the search last completed
        self.was_stopped = False  # by `tuner stop`, when it last ended
        self.starts: dict[int, list[Start]] = defaultdict(list)
        self.false_starts: dict[int, set[tuple[int, int]]] = defaultdict(set)  # each a repeat and its restarts
        self._ledger = LedgerReader(store)
        self._curves = LedgerReader(store, CURVES)
        self._logged_to: dict[tuple[int, str], int] = {}
        self._reported: dict[tuple[int, int, float], float] = {}  # the time, by trial, repeat and step
        self._finals: set[tuple[int, str, float]] = set()

    def config(self, config: dict[str, Any], loop: dict[str, Any], tuned: Collection[str]) -> dict[str, Any]:
        """Returns a trial's config, with those loop settings that are set and apply to it.

        A tuned list becomes its text, so that it is one parameter and not one for each item.
        """
        lists = [(path, item) for path, item in walk(config) if isinstance(item, list | tuple)]
        config = with_changes(config, [(path, str(item)) for path, item in lists if dotted(path) in tuned])
        keys = OWN_LOOP_KEYS if self.state.drivers[-1].has_own_loop else loop
        applied = {key: value for key, value in loop.items() if value and key in keys}
        return {"loop": applied, **config} if applied else config

    def refresh(self) -> None:
        """Reads what has been added to the run."""
        for event in self._ledger.read():
            if isinstance(event, events.SearchEnded):
                self.was_stopped = self.state.is_stopping
            self.state.apply(event)
            if isinstance(event, events.Evaluated):
                self._reported[event.trial, event.repeat, event.at.steps] = event.time
            if isinstance(event, events.SearchEnded) and self.state.trials:
                self._add_ending(event)
            elif isinstance(event, _TRACKED) and self.state.has_trial(event.trial):
                self._add(event)
                if isinstance(event, events.Restarted) and event.is_rescored:
                    self._on_rescored(event)
            elif isinstance(event, events.AttemptStarted) and self.state.has_trial(event.trial):
                self._add_start(event)
        for event in self._curves.read():
            if isinstance(event, events.Logged):
                self._add_log(event)

    def batches_after(self, cursors: Mapping[int, Cursor]) -> list[Batch]:
        """Returns a batch for each trial that has entries beyond its cursor."""
        batches = []
        for trial in self.state.all_trials():
            number = trial.number
            start = cursors.get(number, Cursor())
            # A crash can take lines from the ledger that a tracker has already had.
            end = Cursor(max(start.events, len(self.events[number])), max(start.logs, len(self.logs[number])))
            if end != start:
                batches.append(Batch(number, start, end))
        return batches

    def entries(self, batch: Batch) -> list[Entry]:
        """Returns a batch's entries, in the order of their times."""
        recorded = self.events[batch.trial][batch.start.events : batch.end.events]
        logged = self.logs[batch.trial][batch.start.logs : batch.end.logs]
        return sorted(recorded + logged, key=lambda entry: entry.time)

    def last_active(self, trial: int) -> float:
        """Returns the time of a trial's latest entry, apart from the end of the search."""
        entries = self.events[trial] + self.logs[trial][-1:]
        return max(entry.time for entry in entries if isinstance(entry.event, events.TrialEvent))

    def metrics(self, entry: Entry) -> Iterator[tuple[str, float]]:
        """Yields the entry's numbers under their full names."""
        event = entry.event
        if not isinstance(event, events.Measured):
            return
        metrics = dict(event.metrics or {})
        if isinstance(event, events.Evaluated):
            metrics[f"best/{self.state.objective.metric}"] = entry.score
        yield from _prefixed(self._series(event) + _GROUPS.get(type(event), ""), metrics)

    def files(self, entry: Entry) -> Iterator[tuple[str, MediaFile]]:
        """Yields the entry's figures and other files under their full names."""
        event = entry.event
        if isinstance(event, events.Measured):
            yield from _prefixed(self._series(event) + _GROUPS.get(type(event), ""), event.files)

    def histograms(self, entry: Entry) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the entry's histograms under their full names."""
        if isinstance(entry.event, events.Logged):
            yield from _prefixed(self._series(entry.event), entry.event.histograms)

    def prefix(self, repeat: int, restarts: int) -> str:
        """Returns the prefix that makes each repeat, and each new start of it, a series of its own."""
        repeats = self.state.drivers[-1].settings["repeats"] if self.state.drivers else {}
        prefix = ""
        if repeats.get("folds"):
            prefix = f"fold{repeat}/"
        elif (repeats.get("seeds") or 1) > 1:
            prefix = f"seed{repeat}/"
        if restarts:
            prefix += f"retry{restarts}/"
        return prefix

    def _series(self, event: events.RepeatEvent) -> str:
        return self.prefix(event.repeat, event.restarts)

    def _add_ending(self, event: events.SearchEnded) -> None:
        # A search has no experiment of its own, so its ending goes into its winner's.
        winner = self.state.winner() or next(reversed(self.state.trials.values()))
        entry = Entry(event, score=winner.score, weights=self.state.best_weights(winner))
        self.events[winner.number].append(entry)
        self.last_ending = entry
        self.winners.add(winner.number)
        if event.state is SearchState.COMPLETED and self.state.winner():
            self.winner = winner.number

    def _add_start(self, event: events.AttemptStarted) -> None:
        if event.kind is AttemptKind.TRAIN:
            trial = self.state.trial(event.trial)
            reported = None
            if checkpoint := trial.latest_checkpoint(event.repeat):
                reported = self._reported.get((event.trial, event.repeat, checkpoint.at.steps), event.time)
            self.starts[event.trial].append(Start(event.time, event.repeat, trial.times_wiped(event.repeat), reported))

    def _on_rescored(self, event: events.Restarted) -> None:
        """Moves the running attempt to the training that its scores now count for.

        If no attempt came before it, the wiped scores were a false start: they came from the wrong series of the same
        training, as when a script prints a score and then logs it.
        """
        starts = self.starts[event.trial]
        if not starts:
            return
        training = (starts[-1].repeat, starts[-1].restarts)
        if not any((start.repeat, start.restarts) == training for start in starts[:-1]):
            self.false_starts[event.trial].add(training)
        starts[-1] = starts[-1]._replace(restarts=starts[-1].restarts + 1)

    def _add(self, event: events.TrialEvent) -> None:
        trial = self.state.trial(event.trial)
        match event:
            case events.FinalEvaluated():
                entry = Entry(event, trial.repeats[event.repeat].at)
                key = (trial.number, self._series(event), entry.at.steps)
                if key in self._finals:
                    return
                self._finals.add(key)
            case events.Measured():
                entry = Entry(event, self._plotted(event.at), trial.repeats[event.repeat].score)
            case events.StateChanged():
                entry = Entry(event, self._plotted(event.at or START), trial.score)
            case _:
                entry = Entry(event)
        self.events[trial.number].append(entry)

    def _plotted(self, at: Progress) -> Progress:
        """Trackers need steps that are whole and rise, which a function's or a command's own need not be."""
        if self.state.drivers and self.state.drivers[-1].has_own_loop:
            return replace(at, steps=at.epochs)
        return at

    def _add_log(self, event: events.Logged) -> None:
        key = (event.trial, self._series(event))
        if event.at.steps > self._logged_to.get(key, -1):
            self._logged_to[key] = int(event.at.steps)
            self.logs[event.trial].append(Entry(event, event.at))


def _prefixed(prefix: str, values: Mapping[str, T | None]) -> Iterator[tuple[str, T]]:
    for name, value in values.items():
        if value is not None:
            yield prefix + name, value
