"""A run as its ledger tells it. The driver and every reader fold the same events through this one class."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tuner.core.files import SavedFile, SharedFile
from tuner.core.progress import START, UNITS, Progress
from tuner.core.series import Series
from tuner.core.states import AttemptKind, Cause, TrialState
from tuner.core.tradeoffs import Tradeoffs
from tuner.record import events
from tuner.record.cards import CardRecord
from tuner.record.lengths import LengthEstimate, with_fraction
from tuner.record.results import move_result
from tuner.record.standings import Standings
from tuner.record.study import StudyRecord, constraints_in, widened
from tuner.record.trials import Ancestor, AttemptRecord, KeptFile, Repeat, RestartRecord, TrialRecord
from tuner.record.values import copied, with_changes

Positioned = events.Evaluated | events.StateChanged | events.CheckpointSaved


@dataclass(frozen=True)
class CheckRecord:
    """A result of the safety net, with the index of the driver whose code it is about."""

    event: events.Checked
    driver: int


def _keeps_to(series: Series, earlier: events.DriverStarted, later: events.DriverStarted) -> bool:
    """Returns whether a driver's scores still come from the run's series. It may have been started to correct that."""
    before, now = (driver.settings.get("objective", {}) for driver in (earlier, later))
    is_same = earlier.task == later.task and all(before.get(key) == now.get(key) for key in ("metric", "pattern"))
    return is_same and (now.get("series") == before.get("series") or now.get("series") == series.name)


class RunState(Standings):
    """The trials of a run, and what they have cost. It changes only through `apply`.

    Example:
        >>> state = RunState()
        >>> for event in LedgerReader(store).read():
        ...     state.apply(event)
        >>> state.winner().score
        0.98
    """

    def __init__(self) -> None:
        super().__init__()
        self.answers: dict[str, events.RequestAnswered] = {}  # by request
        self.added = 0  # trials from `tuner add`, which come on top of `search.trials`
        self.is_stopping = False  # `tuner stop` was given for the whole search, which has not ended yet
        self.checks: list[CheckRecord] = []
        self.counts: Counter[TrialState] = Counter()
        self.spent: dict[str, float] = dict.fromkeys(UNITS, 0)
        self.seconds = 0.0  # during which a driver was searching
        self.cards: dict[str, CardRecord] = {}  # the GPUs that workers have held, by key
        self.packings: list[events.PackingChanged] = []
        self.ending: events.SearchEnded | None = None
        self.base: dict[str, Any] = {}
        self.series: Series | None = None  # that gives a command's scores, once it is settled
        self.length = LengthEstimate()  # of a function or a command
        self.first_share: float | None = None  # of the length, at the run's first evaluation after some training
        self.rungs: events.RungsChanged | None = None  # the latest
        self.why_fixed: dict[str, str | None] = {}  # by each dimension that was probed; None if a fork may change it
        self.probed_until: dict[str, Progress] = {}  # for those of them that later checkpoints need a new probe of
        self.noisy_paths: set[str] = set()  # in the code's variables, at which two equal setups differ
        self.study = StudyRecord()
        self.unknown_kinds: Counter[str] = Counter()  # events that this release cannot read
        self.released: list[KeptFile] = []  # files that the record has let go of, for the recorder to delete
        self.claims: dict[int, frozenset[SharedFile]] = {}  # of running attempts, by trial; only the driver knows them
        self._holders: dict[str, set[int]] = defaultdict(set)  # the trials that share a forked checkpoint, by its path
        self._clock_read_at: float | None = None  # the clock runs from a driver's first attempt

    def trial(self, number: int) -> TrialRecord:
        """Returns the trial or the retraining of this number."""
        return self.trials.get(number) or self.retrainings[number]

    def has_trial(self, number: int) -> bool:
        """Returns whether a trial or a retraining has this number."""
        return number in self.trials or number in self.retrainings

    def all_trials(self) -> list[TrialRecord]:
        """Returns the search's trials, and then the retrainings."""
        return [*self.trials.values(), *self.retrainings.values()]

    @property
    def next_number(self) -> int:
        """The number that the next trial or retraining gets."""
        return max(next(reversed(self.trials), -1), next(reversed(self.retrainings), -1)) + 1

    @property
    def gpu_hours(self) -> float:
        """The hours in which workers have held cards. A shared card counts once."""
        return sum(record.total.seconds for record in self.cards.values()) / 3600

    @property
    def has_optuna_objective(self) -> bool:
        """Whether the search runs an Optuna objective, which defines its space as it runs."""
        return bool(self.drivers and self.drivers[-1].settings.get("optuna"))

    @property
    def space(self) -> dict[str, Any]:
        """A description of each dimension: of the latest search file, or as far as an Optuna objective has shown it."""
        return self.study.space or self.drivers[-1].space

    def config(self, trial: TrialRecord, driver: events.DriverStarted | None = None) -> dict[str, Any]:
        """Returns a copy of the trial's whole config, without any key that the base has gained since `driver`."""
        if trial.suggested:
            return dict(copied(trial.params))
        base = driver.base if driver else self.base
        config: dict[str, Any] = copied(with_changes(base, trial.origin.changes))
        return config

    def last_trainer(self, trial: TrialRecord) -> events.DriverStarted:
        """Returns the driver that last trained the trial, or the latest if none has."""
        trained = [attempt.driver for attempt in trial.attempts if attempt.kind is AttemptKind.TRAIN]
        return self.drivers[trained[-1] if trained else -1]

    def seconds_at(self, time: float) -> float:
        """Returns what the search's clock shows at a time on the wall clock."""
        if self._clock_read_at is None:
            return self.seconds
        return self.seconds + max(0.0, time - self._clock_read_at)

    def pause_running(self, reason: str) -> None:
        """Marks the trials that seem to be running as paused, for when no driver is running them."""
        for trial in self.all_trials():
            if trial.state is TrialState.RUNNING:
                self._set_state(trial, TrialState.PAUSED, reason, Cause.INTERRUPTED)

    def apply(self, event: events.Event) -> None:
        """Brings the state up to date with the next event."""
        if isinstance(event, events.TrialEvent):
            self._read_clock(event)
            if isinstance(event, events.TrialCreated):
                self._on_trial_created(event)
            elif self.has_trial(event.trial):  # it is absent only where the ledger is damaged
                self._apply_to_trial(self.trial(event.trial), event)
        elif isinstance(event, events.UnknownEvent):
            self.unknown_kinds[event.kind] += 1
        elif isinstance(event, events.DriverStarted):
            self._on_driver_started(event)
        elif isinstance(event, events.Cleaned):
            self._on_cleaned(event)
        else:
            self._read_clock(event)
            self._apply_to_search(event)

    def _read_clock(self, event: events.Event) -> None:
        if self._clock_read_at is not None or isinstance(event, events.AttemptStarted):
            self.seconds = self.seconds_at(event.time)
            self._clock_read_at = event.time

    def _apply_to_search(self, event: events.Event) -> None:
        match event:
            case events.SearchEnded():
                self.ending = event
                self._clock_read_at = None
                self.is_stopping = False
                self.pause_running("the search stopped")
            case events.ConfirmationStarted():
                self.rounds.append(event)
            case events.PackingChanged():
                self.packings.append(event)
            case events.CardUsed():
                self.cards.setdefault(event.card.key, CardRecord(event.card)).add(event, self.seconds)
            case events.RungsChanged():
                self.rungs = event
            case events.RequestAnswered():
                self._on_request_answered(event)
            case events.StudyTrialAdded() | events.StudyAttributesSet() if self.drivers:
                self.study.apply(event, self.drivers[-1])

    def _on_trial_created(self, event: events.TrialCreated) -> None:
        trial = TrialRecord(event.trial, event, [Repeat(seed) for seed in event.seeds])
        if event.parent in self.trials:
            self._inherit(trial, self.trials[event.parent])
        if trial.is_retraining:
            self.retrainings[trial.number] = trial
            if event.confirms in self.trials:
                trial.suggested = dict(self.trials[event.confirms].suggested)
        else:
            self.trials[trial.number] = trial
            self.counts[trial.state] += 1
            self.added += event.source == "added"

    def _inherit(self, trial: TrialRecord, parent: TrialRecord) -> None:
        """Gives a forked trial its parent's latest checkpoint, and the curve up to there."""
        if not parent.can_fork:  # the ledger is damaged
            return
        checkpoint = parent.checkpoints[-1]
        theirs = parent.current
        own = trial.current
        earlier = [evaluation for evaluation in theirs.evaluations if not evaluation.at.comes_after(checkpoint.at)]
        own.evaluations = [replace(evaluation, trial=trial.number, weights=None) for evaluation in earlier]
        own.inherited = len(earlier)
        own.ancestors = theirs.ancestors
        if not own.ancestors or own.ancestors[-1].until != checkpoint.at:  # or else the parent has only passed it on
            own.ancestors += (Ancestor(parent.number, checkpoint.at),)
        own.running.inherit(self.objective, own.scores)
        own.scores_so_far = theirs.scores_so_far[: own.inherited]
        own.untrained = theirs.untrained
        own.source = theirs.source
        own.at = checkpoint.at
        trial.parameters = parent.parameters
        trial.checkpoints = [checkpoint]
        self._holders[checkpoint.path] |= {parent.number, trial.number}

    def _release(self, files: Iterable[KeptFile]) -> None:
        """Lists files for deletion that a trial has just let go of, unless another still holds them."""
        for file in files:
            holders = map(self.trial, self._holders.get(file.path, ()))
            if not any(held.path == file.path for holder in holders for held in holder.files()):
                self.released.append(file)

    def _on_request_answered(self, event: events.RequestAnswered) -> None:
        self.answers[event.request] = event
        if event.action != "stop" or event.error:
            return
        if event.trial is None:
            self.is_stopping = True
        elif event.trial in self.trials:
            self.trials[event.trial].was_stopped = True

    def _apply_to_trial(self, trial: TrialRecord, event: events.TrialEvent) -> None:
        match event:
            case events.Measured() | events.StateChanged():  # first, since most events are
                self._apply_report(trial, event)
            case events.AttemptStarted():
                self._on_attempt_started(trial, event)
            case events.Restarted():
                self._on_restarted(trial, event)
            case events.FilesReleased():
                self._on_files_released(trial, event)
            case events.FilesDeleted():
                trial.deleted += event.paths
            case events.PassedOver():
                trial.passed_over = event.reason
            case events.ParamSuggested():
                trial.suggested[event.name] = event
                self.study.space[event.name] = widened(self.study.space.get(event.name), event.name, event.dimension)
            case events.TrialAttributesSet():
                trial.user_attrs |= event.user_attrs
                trial.system_attrs |= event.system_attrs
                trial.constraints |= constraints_in(event.system_attrs)
                trial.was_told |= event.was_told
            case _:
                self._apply_report(trial, event)

    def _apply_report(self, trial: TrialRecord, event: events.TrialEvent) -> None:
        is_without_worker = trial.state is TrialState.PAUSED and isinstance(event, events.StateChanged)
        if trial.attempts and not is_without_worker:
            trial.attempts[-1].until = self.seconds
        if trial.is_open_ended and isinstance(event, Positioned) and event.at:
            event = replace(event, at=with_fraction(event.at, self.length.usual))
        match event:
            case events.Evaluated():
                self._on_evaluated(trial, event)
            case events.StateChanged():
                self._on_state_changed(trial, event)
            case events.CheckpointSaved():
                self._advance(trial.repeats[event.repeat], event.at)
                trial.checkpoints.append(self._kept(event.file, event.repeat, event.at))
                trial.faults.clear()
            case events.ModelSaved():
                for evaluation in trial.repeats[event.repeat].evaluations[event.evaluation :][:1]:  # unless damaged
                    self._move_result(trial, replace(evaluation, weights=event.file))
            case events.SnapshotSaved():
                trial.repeats[event.repeat].snapshots.append(self._kept(event.file, event.repeat))
            case events.SeriesChosen():
                trial.repeats[event.repeat].source = event
                if event.is_settled and (self.series is None or event.series.overtakes(self.series)):
                    self.series = event.series
            case events.AttemptMeasured() if trial.attempts:
                trial.attempts[-1].usage = event
            case events.ModelBuilt():
                trial.parameters = event.parameters
                trial.device = event.device
                trial.first_rate = event.rate
            case events.EvaluatedBefore():
                trial.repeats[event.repeat].before = event
            case events.FinalEvaluated():
                trial.repeats[event.repeat].final = event
            case events.Checked():
                self._on_checked(trial, event)
            case events.KeysProbed():
                self.why_fixed |= event.why_fixed
                for name in event.why_fixed:
                    self.probed_until.pop(name, None)
                at = trial.checkpoints[-1].at if trial.checkpoints else START
                self.probed_until |= dict.fromkeys(event.temporary, at)
                self.noisy_paths.update(event.noisy_paths)

    def _advance(self, repeat: Repeat, at: Progress) -> None:
        """Moves the repeat on. Training that is replayed after a resume is not counted twice."""
        if at.is_ahead_of(repeat.at):
            for unit, now, before in zip(UNITS, at.counters, repeat.at.counters, strict=True):
                if now > before:
                    self.spent[unit] += now - before
            repeat.at = at

    def _kept(self, file: SavedFile, repeat: int, at: Progress = START) -> KeptFile:
        return KeptFile(file, len(self.drivers) - 1, repeat, at)

    def _set_state(
        self,
        trial: TrialRecord,
        state: TrialState,
        reason: str | None = None,
        cause: Cause | None = None,
        traceback: str | None = None,
    ) -> None:
        if not trial.is_retraining:
            self.counts[trial.state] -= 1
            self.counts[state] += 1
        trial.state = state
        trial.reason = reason
        trial.cause = cause
        trial.traceback = traceback

    def _on_driver_started(self, event: events.DriverStarted) -> None:
        if self.series and self.drivers and not _keeps_to(self.series, self.drivers[-1], event):
            self.series = None
        if self.drivers and self.drivers[-1].source != event.source:  # edited code may use its keys in other ways
            self.why_fixed = {}
        self.drivers.append(event)
        self.ending = None
        self._clock_read_at = None
        self.base = event.base
        self.objective = event.objective
        self.tradeoffs = Tradeoffs.of(event.settings.get("objective", {}))
        self.returns_other_scores |= self.has_optuna_objective  # so that, as in a study, a pruned trial does not win
        self.pause_running("interrupted")

    def _on_cleaned(self, event: events.Cleaned) -> None:
        self._clock_read_at = None  # a driver that was killed has left it running
        for number in filter(self.has_trial, event.trials):
            self.trial(number).was_cleaned = True

    def _on_attempt_started(self, trial: TrialRecord, event: events.AttemptStarted) -> None:
        attempt = AttemptRecord(
            kind=event.kind,
            repeat=event.repeat,
            slot=event.slot,
            driver=len(self.drivers) - 1,
            time=event.time,
            since=self.seconds,
            until=self.seconds,
            leaves_loose_model=event.leaves_loose_model,
        )
        trial.attempts.append(attempt)
        trial.repeats[event.repeat].has_loose_model = event.leaves_loose_model
        trial.passed_over = None
        trial.was_cleaned = False
        if event.kind is AttemptKind.TRAIN and not trial.state.is_finished:
            self._set_state(trial, TrialState.RUNNING)

    def _on_evaluated(self, trial: TrialRecord, event: events.Evaluated) -> None:
        repeat = trial.repeats[event.repeat]
        self._advance(repeat, event.at)
        if not event.at.steps and not event.at.is_complete and repeat.untrained == len(repeat.evaluations):
            repeat.untrained += 1
        if self.first_share is None and event.at.steps and event.at.fraction:
            self.first_share = event.at.fraction
        repeat.evaluations.append(event)
        repeat.latest |= event.metrics or {}
        repeat.final = None
        trial.faults.clear()
        if event.is_returned and repeat.running.score not in (None, event.score):
            self.returns_other_scores = True
        gives_the_score = self._adds_to_the_score(event, repeat)
        repeat.scores_so_far.append(repeat.running.score)
        if event.weights or (gives_the_score and not event.is_unsaved):
            self._move_result(trial, event)

    def _move_result(self, trial: TrialRecord, evaluation: events.Evaluated) -> None:
        weights = None
        if evaluation.weights:
            weights = self._kept(evaluation.weights, evaluation.repeat, evaluation.at)
            self.saves_models = True
        displaced = move_result(trial.repeats[evaluation.repeat], evaluation, weights)
        if displaced and not trial.has_checkpoint(displaced.path):
            self._release([displaced])

    def _adds_to_the_score(self, evaluation: events.Evaluated, repeat: Repeat) -> bool:
        if not self.drivers:  # the objective is lost, but the worker knew it, and saved only improvements
            return bool(evaluation.weights) and repeat.running.add(self.objective, evaluation.score, is_returned=True)
        return repeat.running.add(self.objective, evaluation.score, evaluation.at, is_returned=evaluation.is_returned)

    def _on_checked(self, trial: TrialRecord, event: events.Checked) -> None:
        driver = len(self.drivers) - 1
        for file in trial.files():
            if file.path == event.of:
                driver = file.driver
        self.checks.append(CheckRecord(event, driver))

    def _on_state_changed(self, trial: TrialRecord, event: events.StateChanged) -> None:
        if event.at:
            self._advance(trial.repeats[trial.repeat if event.repeat is None else event.repeat], event.at)
        if event.repeat_ended:
            if trial.is_open_ended or (self.drivers and self.drivers[-1].has_own_loop):
                self._learn_length(event.repeat_ended, trial.current)
            if trial.current.score != trial.current.running.score:
                self.saves_other_scores = True
            trial.current.ended = event.repeat_ended
        if event.cause:
            trial.faults[event.cause] += 1
        self._set_state(trial, event.state, event.reason, event.cause, event.traceback)

    def _learn_length(self, ending: TrialState, ended: Repeat) -> None:
        """Updates the estimated length. A new estimate gives every earlier evaluation a new fraction."""
        before = self.length.usual
        self.length.add(ending, [evaluation.at for evaluation in ended.evaluations])
        if self.length.usual is before:
            return
        for trial in self.trials.values():
            if trial.is_open_ended:
                trial.repeats = [self._with_fractions(repeat) for repeat in trial.repeats]

    def _with_fractions(self, repeat: Repeat) -> Repeat:
        length = self.length.usual
        evaluations = [
            replace(evaluation, at=with_fraction(evaluation.at, length)) for evaluation in repeat.evaluations
        ]
        return replace(repeat, evaluations=evaluations, at=with_fraction(repeat.at, length))

    def _on_restarted(self, trial: TrialRecord, event: events.Restarted) -> None:
        repeat = trial.repeats[event.repeat]
        trial.restarts.append(RestartRecord(event, repeat.scores))
        trial.faults.clear()
        trial.passed_over = None
        repeat.ended = None
        trial.was_told = False
        if event.seed is not None:
            wiped = [repeat.weights, *repeat.snapshots, *trial.checkpoints]
            trial.repeats[event.repeat] = Repeat(event.seed)
            trial.checkpoints = []
            self._release(filter(None, wiped))
        if event.is_rescored:  # the new series counts this training again
            for unit in UNITS:
                self.spent[unit] -= repeat.at[unit]
        else:
            self._set_state(trial, TrialState.PAUSED, event.reason, Cause.RESTART)

    def _on_files_released(self, trial: TrialRecord, event: events.FilesReleased) -> None:
        paths = set(event.paths)
        released = [file for file in trial.files() if file.path in paths]
        trial.checkpoints = [file for file in trial.checkpoints if file.path not in paths]
        for repeat in trial.repeats:
            repeat.snapshots = [file for file in repeat.snapshots if file.path not in paths]
            if repeat.weights and repeat.weights.path in paths:
                repeat.weights = None
        self._release(released)
