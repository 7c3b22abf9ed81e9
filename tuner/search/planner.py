"""Decides what each free worker does next, and records what workers report."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tuner.core.decisions import Decision, Outcome
from tuner.core.progress import Progress
from tuner.core.states import AttemptKind, Cause, SearchState, TrialState
from tuner.record.events import (
    AttemptStarted,
    CheckpointSaved,
    Evaluated,
    Event,
    FilesReleased,
    ModelSaved,
    Restarted,
    RungsChanged,
    SearchEnded,
    SeriesChosen,
    StateChanged,
)
from tuner.record.retention import Retention
from tuner.record.script_files import ScriptFiles
from tuner.record.state import RunState
from tuner.record.storage import Store
from tuner.record.trials import TrialRecord
from tuner.search import endings, faults
from tuner.search.attempt_builder import AttemptBuilder
from tuner.search.attempts import Attempt
from tuner.search.confirmer import Confirmer
from tuner.search.default_plateau import ends_flat_trial
from tuner.search.fail_fast import FailFast
from tuner.search.limits import Limits
from tuner.search.messages import CanResume, Claim, Flat, Message, SetUp, Trained
from tuner.search.methods import build_method
from tuner.search.proposer import Proposer
from tuner.search.safety_net import SafetyNet
from tuner.search.schedulers.base import Backlog, Resume
from tuner.search.winner_model import WinnerModel
from tuner.spec.command import Command
from tuner.spec.search_file import SearchFile

STOPPED = "stopped by `tuner stop`"


@dataclass(frozen=True)
class _Work:
    """What a free worker could do."""

    trial: TrialRecord | None  # None for a new trial
    kind: AttemptKind = AttemptKind.TRAIN
    is_retraining: bool = False  # the confirmer says of which trial


class Planner:
    """The search's decisions. It starts no process and changes no file, so a simulation can use it as it is.

    Args:
        spec: The search file.
        state: The run, which may hold trials already.
        write: Records an event, and applies it to `state`.
        clock: Gives the time in a simulation. A real search has none.
        store: The run's storage, to measure and check files. A simulation has none.
    """

    def __init__(
        self,
        spec: SearchFile,
        state: RunState,
        write: Callable[[Event], None],
        clock: Callable[[], float] | None = None,
        store: Store | None = None,
    ) -> None:
        is_live = clock is None
        keep = spec.settings.keep
        self.spec = spec
        self.state = state
        self.search = spec.settings.search
        self.limits = Limits(self.search, state, clock or time.time)
        kept = max(keep.best, self.search.confirm.top) if self.search.confirm else keep.best
        script_files = ScriptFiles(state, store) if store and isinstance(spec.task, Command) else None
        self.retention = Retention(state, write, kept, keep.disk, keep.checkpoints, script_files)
        self.method = build_method(spec, state, self.limits, self.retention, is_live=is_live)
        self.proposer = Proposer(spec, state, self.method.sampler, self.method.history)
        self.safety_net = SafetyNet(state, is_on=self.search.verify and is_live and spec.capabilities.leaves_model)
        self.active: dict[int, Attempt] = {}  # by trial
        self.live: dict[int, Progress] = {}  # where running trials are, which is ahead of the record
        self.halted: SearchEnded | None = None  # the search's ending, if it stops before its limits

        self._write = write
        self._builder = AttemptBuilder(spec, state, self.safety_net)
        self._fail_fast = FailFast(self.search, state)
        self._confirmer = Confirmer(spec.settings, state, write, self.limits)
        self._winner_model = WinnerModel(spec, state, write, self.limits, store)
        self._waiting: dict[int, TrialRecord] = {}  # paused, and resumes as soon as it may
        self._at_rungs: dict[int, TrialRecord] = {}  # paused at a rung, and resumes if it is promoted
        self._owed_final: dict[int, TrialRecord] = {}
        self._trained: dict[int, Outcome] = {}  # how training ended, for attempts that do something after it
        self._flat: set[int] = set()  # trials that are about to ask whether their plateau ends them
        self._reads_checkpoints = False  # whether code with its own loop has shown that it can resume
        for trial in state.all_trials():
            self._observe(trial)
            self._enqueue(trial)
        self.retention.free_script_files()

    def next_attempt(self, slot: int) -> Attempt | None:
        """Returns the next attempt for the free worker in this slot, or None if there is nothing for it now."""
        work = self._next_work()
        if work is None:
            return None
        trial = work.trial
        if work.is_retraining and not (trial := self._confirmer.take()):
            return self.next_attempt(slot)
        if trial is None:
            created = self.proposer.take()
            self._write(created)
            trial = self.state.trials[created.trial]
        return self._start(trial, work.kind, slot)

    def can_start(self) -> bool:
        """Returns whether a free worker would get an attempt."""
        return self._next_work() is not None

    def has_work(self) -> bool:
        """Returns whether any attempt is running or could start."""
        return bool(self.active) or self.can_start()

    def max_useful_slots(self) -> float:
        """Returns how many workers the rest of the search could keep busy."""
        if self.halted:
            return len(self.active)
        new = 0.0
        if not self.limits.reason_to_stop_now():
            new = max(0, min(self.limits.trials_left, self.proposer.max_left))
        queued = len(self._waiting) + len(self._at_rungs) + len(self._owed_final)
        return max(1, new + len(self.active) + queued, self._confirmer.max_retrainings)

    def halt(self, state: SearchState, reason: str) -> None:
        """Ends the search early: nothing more starts, and running trials are told to pause."""
        self.halted = self.halted or SearchEnded(state=state, reason=reason)

    def ending(self) -> SearchEnded:
        """Returns the search's last event, once there is no more work."""
        if self.halted:
            return self.halted
        if reason := self._winner_model.failure():
            return SearchEnded(state=SearchState.FAILED, reason=reason)
        if self.state.winner():
            return SearchEnded(state=SearchState.COMPLETED, reason=self._reason_for_ending())
        return SearchEnded(
            state=SearchState.FAILED, reason=endings.why_no_winner(self.state, self._reason_for_ending())
        )

    def reconsider(self, trial: TrialRecord) -> None:
        """Takes note of a trial that `tuner add` has created, or that `tuner stop` has stopped."""
        if trial.number not in self.active and not trial.state.is_finished:
            self._requeue(trial)

    def on_wait(self, number: int) -> None:
        """Notes that the trial's attempt begins only now, since it had to wait for a new worker."""
        trial = self.state.trial(number)
        self._builder.note_wait(trial, time.time() - trial.attempts[-1].time)

    def on_progress(self, number: int, at: Progress) -> None:
        """Notes how far a running trial has come."""
        self.live[number] = at

    def on_message(self, number: int, message: Message) -> None:
        """Takes the next message from the worker that holds this trial."""
        trial = self.state.trial(number)
        match message:
            case SetUp(seconds):
                self.method.scheduler.on_setup(seconds)
            case Trained(outcome):
                self._trained[number] = outcome
            case Claim(files):
                self.state.claims[number] = files
            case Flat():
                self._flat.add(number)
            case CanResume():
                self._reads_checkpoints = True
            case SeriesChosen():
                chosen = self.state.series
                self._write(message)
                self._observe(trial)
                if self.state.series is not chosen:
                    self._restart_those_with_other_series()
            case Evaluated() | ModelSaved() | Restarted():
                self._write(message)
                self._observe(trial)
                self.retention.trim(trial)
            case CheckpointSaved():
                self._write(message)
                self.retention.trim(trial)
            case _:
                self._write(message)

    def on_outcome(self, number: int, outcome: Outcome) -> None:
        """Ends the trial's attempt."""
        self._end_attempt(self.state.trial(number), outcome)

    def on_lost_worker(self, number: int, cause: Cause, detail: str) -> None:
        """Ends the attempt of a trial whose worker is gone."""
        trial = self.state.trial(number)
        self._end_attempt(trial, faults.after_lost_worker(trial, cause, detail))

    def decide(self, number: int, *, is_asking: bool) -> Decision | None:
        """Returns the order that ends a running trial's attempt, or None if it continues.

        Args:
            number: The trial.
            is_asking: Whether its worker has just evaluated, and waits for the answer.
        """
        trial = self.state.trial(number)
        is_flat = is_asking and number in self._flat
        if is_flat:
            self._flat.remove(number)
        if self.halted:
            return Decision.pause(self.halted.reason, Cause.INTERRUPTED)
        if self.active[number].kind is not AttemptKind.TRAIN or number in self._trained:
            return None
        if trial.was_stopped:
            return Decision(TrialState.PRUNED, STOPPED, Cause.STEERED)
        if is_flat and ends_flat_trial(self.spec, self.state, self.method.reference, trial):
            return Decision(TrialState.PLATEAUED, f"{self.state.objective.metric} stopped changing")
        if trial.is_retraining and not self.state.is_stopping:
            return None  # the limits and the rungs are the search's
        if self._winner_model.is_retraining(trial):
            return self._winner_model.decide(trial)
        if reason := self.limits.reason_to_stop_now():
            return Decision.pause(f"the search {reason}", Cause.LIMIT)
        if self._is_out_of_budget(trial, is_asking=is_asking):
            return Decision.pause(f"the search reached the budget of {self.search.budget}", Cause.LIMIT)
        if is_asking:
            return self._ask_scheduler(trial)
        return None

    def _reason_for_ending(self) -> str:
        if reason := self.limits.reason_to_stop_now():
            return reason
        if not self.proposer.is_exhausted or self._waiting or self._at_rungs:
            return f"reached {self.limits.nearest()}"
        if self.search.method == "queue":
            return "every run is done"
        return "the space is exhausted, so every config has been tried"

    def _is_out_of_budget(self, trial: TrialRecord, *, is_asking: bool) -> bool:
        budget = self.search.budget
        if budget is None:
            return False
        if is_asking:
            return not self.limits.has_budget_beside(other for other in self._training() if other is not trial)
        return self.unrecorded(budget.unit) > self.limits.budget_left and self.state.winner() is not None

    def unrecorded(self, unit: str) -> float:
        """Returns the training that running trials have done since their last events."""
        return sum(max(0, at[unit] - self.state.trial(number).current.at[unit]) for number, at in self.live.items())

    def _ask_scheduler(self, trial: TrialRecord) -> Decision | None:
        may_pause = self.safety_net.allows_pauses and self._can_pause_now(trial)
        self.retention.may_pause = may_pause
        decision = self.method.scheduler.on_result(trial)
        self.retention.may_pause = self.safety_net.allows_pauses  # other trials stay paused, whatever this one can do
        if decision is None or not decision.is_pause:
            return decision
        if not may_pause:
            return replace(decision, state=TrialState.PRUNED)
        return replace(decision, checks_resume=self.safety_net.claim_resume_check(trial))

    def _can_pause_now(self, trial: TrialRecord) -> bool:
        """Returns whether the trial could resume from its latest evaluation."""
        if self.spec.capabilities.can_pause:
            return True
        checkpoint = trial.latest_checkpoint(trial.repeat)
        return self._reads_checkpoints and checkpoint is not None and checkpoint.at.epochs == trial.current.at.epochs

    def _pruned_if_unable_to_resume(self, trial: TrialRecord, outcome: Outcome) -> Outcome:
        """A limit prunes a trial that could only start over. An interrupted one stays paused, and is replayed."""
        if self.spec.capabilities.can_pause or outcome.cause is not Cause.LIMIT or trial.score is None:
            return outcome
        if trial.is_retraining:  # an early score would count in its finalist's mean
            return outcome
        if self.state.is_stopping:  # `tuner stop` is an interruption, and no verdict
            return outcome
        if self._reads_checkpoints and trial.latest_checkpoint(trial.repeat):
            return outcome
        return replace(outcome, state=TrialState.PRUNED)

    def _training(self) -> Iterator[TrialRecord]:
        for attempt in self.active.values():
            if attempt.kind is AttemptKind.TRAIN:
                yield self.state.trial(attempt.number)

    def _next_work(self) -> _Work | None:
        if self.halted:
            return None
        if self._owed_final:
            return _Work(next(iter(self._owed_final.values())), AttemptKind.FINAL)
        if restarted := self._winner_model.regain_lost():
            self._requeue(restarted)
        if trial := self._winner_model.next_to_resume():
            return _Work(trial)
        may_train = not self.limits.reason_to_stop_now() and self.limits.has_budget_beside(self._training())
        if may_train and (work := self._next_training()):
            return work
        if any(number in self.state.trials for number in self.active):
            return None
        # Where a budget or a timeout ends the search, trials stay paused so that a larger one can resume them.
        if self._at_rungs and may_train and not self.method.scheduler.is_finishing():
            for _, trial in sorted(self._at_rungs.items()):
                self._prune(trial)
            return self._next_work()
        if self._confirmer.has_work():
            return _Work(None, is_retraining=True)
        return None if self.active else self._work_for_winner()

    def _next_training(self) -> _Work | None:
        backlog = Backlog(
            waiting=[self._waiting[number] for number in sorted(self._waiting)],
            at_rungs=self._at_rungs.values(),
            can_start_trial=self.limits.trials_left > 0 and not self.proposer.is_exhausted,
            has_listed_runs=self.proposer.has_runs_left,
        )
        action = self.method.scheduler.next_action(backlog)
        if action is None:
            return None
        if isinstance(action, Resume):
            if action.trial.number in self._at_rungs and self.safety_net.checking is not None:
                return None  # until it is known whether a checkpoint can be relied on
            return _Work(action.trial)
        if self.proposer.has_next():
            return _Work(None)
        return self._next_training()  # the space has just turned out to be exhausted

    def _work_for_winner(self) -> _Work | None:
        if changed := self._winner_model.secure():
            for trial in changed:
                self._requeue(trial)
            return self._next_work()
        winner = self.state.winner()
        if winner is None:
            return None
        winner = self.state.model_of(winner)
        best_repeat = winner.repeats[self.state.best_repeat(winner)]
        if endings.lacks_final(best_repeat) and self._builder.loop_of(winner).final != "none":
            return _Work(winner, AttemptKind.FINAL)
        if self.safety_net.owes_winner_check(winner):
            return _Work(winner, AttemptKind.CHECK)
        return None

    def _finals_owed(self, trial: TrialRecord) -> list[int]:
        """Returns the repeats of a finished trial that still need their final evaluation."""
        lacking = [index for index, repeat in enumerate(trial.repeats) if endings.lacks_final(repeat)]
        if lacking and self._builder.loop_of(trial).final == "all":
            return lacking
        return []

    def _start(self, trial: TrialRecord, kind: AttemptKind, slot: int) -> Attempt:
        if kind is AttemptKind.TRAIN:
            repeat = trial.repeat
        elif trial.number in self._owed_final:
            repeat = self._finals_owed(trial)[0]
        else:
            repeat = self.state.best_repeat(trial)
        self._dequeue(trial)
        self._fail_fast.on_start(trial)
        delay = faults.retry_delay(trial)
        self._write(AttemptStarted(trial=trial.number, repeat=repeat, kind=kind, slot=slot))
        self._observe(trial)
        attempt = self._builder.build(trial, kind, repeat, delay)
        if self._winner_model.runs_to_its_end(trial):
            attempt = replace(attempt, runs_to_its_end=True)
        self.active[trial.number] = attempt
        return attempt

    def _end_attempt(self, trial: TrialRecord, outcome: Outcome) -> None:
        attempt = self.active.pop(trial.number)
        self.live.pop(trial.number, None)
        self.state.claims.pop(trial.number, None)
        if outcome.cause in (Cause.STORAGE, Cause.BAD_SETUP):
            self.halt(SearchState.FAILED, outcome.reason or "")
        outcome = self._pruned_if_unable_to_resume(trial, faults.retried_if_transient(trial, outcome))
        self._flat.discard(trial.number)
        length = self.state.length.usual
        self._record_ending(trial, attempt, outcome)
        if self.state.length.usual is not length:  # every evaluation so far has just got a new fraction
            self.method.reference.forget()
            for other in self.state.trials.values():
                self._observe(other)
        self.safety_net.on_attempt_ended(trial)
        self._observe(trial)
        self._enqueue(trial)
        self.retention.free_script_files(after=trial)
        if outcome.state.is_trained:
            self._record_rungs()
        for surplus in self.method.scheduler.surplus(self._at_rungs.values()):
            self._prune(surplus)
        if reason := self._fail_fast.reason_to_give_up(trial, owes_final=trial.number in self._owed_final):
            self.halt(SearchState.FAILED, reason)

    def _record_ending(self, trial: TrialRecord, attempt: Attempt, outcome: Outcome) -> None:
        trained = self._trained.pop(trial.number, None)
        if attempt.kind is AttemptKind.TRAIN:
            # Whatever befell a final evaluation or a check, the training before it stands.
            is_protected = self.method.reference.protects(trial) or self._winner_model.is_retraining(trial)
            prunes = self.search.halving is not None and not is_protected
            self._write(endings.state_change(self.state, trial, attempt.repeat, trained or outcome, prunes=prunes))
            if outcome.damaged_path and not trained:
                self._write(FilesReleased(trial=trial.number, paths=[outcome.damaged_path]))

        has_checked = attempt.kind is AttemptKind.CHECK or (trained and trained.state is TrialState.PAUSED)
        failure: Event | None = None
        if has_checked:
            if outcome.cause is not Cause.INTERRUPTED:  # an interrupted check runs when the search is resumed
                failure = self.safety_net.skipped_check(trial, attempt, outcome.reason)
        elif trained or attempt.kind is AttemptKind.FINAL:
            failure = endings.failed_final(trial, attempt.repeat, outcome)
        if failure:
            self._write(failure)

    def _record_rungs(self) -> None:
        """Records that finished curves have shown a rung to mislead, or have cleared one."""
        if self.method.rungs is None:
            return
        dropped, kept = self.method.rungs.verdicts()
        if len(dropped) != len(self.state.rungs.dropped if self.state.rungs else ()):
            self._write(RungsChanged(dropped=dropped, kept=kept))

    def _prune(self, trial: TrialRecord) -> None:
        del self._at_rungs[trial.number]
        reason = self.method.scheduler.reason_to_prune(trial)
        self._write(StateChanged(trial=trial.number, state=TrialState.PRUNED, reason=reason, cause=Cause.RUNG))
        self._observe(trial)
        self._enqueue(trial)

    def _observe(self, trial: TrialRecord) -> None:
        self._confirmer.observe(trial, self.retention.slots)
        if not trial.is_retraining:
            self.limits.observe(trial)
            self.method.observe(trial)

    def _restart_those_with_other_series(self) -> None:
        """The run's series has been settled or overtaken. Running trials are looked at when their attempts end."""
        for trial in self.state.all_trials():
            is_stale = faults.restart_for_another_series(trial, self.state.series, has_search_failed=False)
            if is_stale and trial.number not in self.active:
                self._dequeue(trial)
                self._enqueue(trial)

    def _requeue(self, trial: TrialRecord) -> None:
        self._dequeue(trial)
        self._observe(trial)
        self._enqueue(trial)

    def _dequeue(self, trial: TrialRecord) -> None:
        for queue in (self._waiting, self._at_rungs, self._owed_final):
            queue.pop(trial.number, None)

    def _enqueue(self, trial: TrialRecord) -> None:
        """Puts a trial that no worker holds into the queue that its state calls for."""
        if retry := faults.new_seed_if_due(trial, self.search.retries):
            self._write(retry)
            self._observe(trial)
        has_failed = self.halted is not None and self.halted.state is SearchState.FAILED
        if restart := faults.restart_for_another_series(trial, self.state.series, has_search_failed=has_failed):
            self._write(restart)
            self._observe(trial)
        if trial.was_stopped and not trial.state.is_finished:
            self._write(StateChanged(trial=trial.number, state=TrialState.PRUNED, reason=STOPPED, cause=Cause.STEERED))
            self._observe(trial)
        if not trial.state.is_finished:
            for restart in faults.restarts_for_lost_weights(trial):
                self._write(restart)
                self._observe(trial)
        self.retention.trim(trial)

        if trial.state.is_finished:
            if not trial.state.has_crashed and self._finals_owed(trial):
                self._owed_final[trial.number] = trial
            else:
                self.retention.settle(trial)
        elif trial.cause is Cause.RUNG:
            self._at_rungs[trial.number] = trial
        elif not trial.is_retraining:
            self._waiting[trial.number] = trial
