"""Decides what each free worker does next, and records what workers report."""

from __future__ import annotations

import time
from collections.abc import Callable

from tuner.core.decisions import Decision, Outcome
from tuner.core.states import AttemptKind, Cause, SearchState, TrialState
from tuner.methods.schedulers.pbt import PopulationBasedTraining
from tuner.planning import endings, faults
from tuner.planning.attempt_builder import AttemptBuilder
from tuner.planning.attempts import Attempt
from tuner.planning.default_plateau import ends_flat_trial
from tuner.planning.fail_fast import FailFast
from tuner.planning.messages import CanResume, Claim, Flat, Message, Reply, Report, SetUp, Trained
from tuner.planning.proposer import Proposer
from tuner.planning.questions import answer
from tuner.planning.safety_net import SafetyNet
from tuner.planning.sources.confirmation import Confirmer
from tuner.planning.sources.finals import FinalEvaluations, WinnerChecks
from tuner.planning.sources.lost_models import LostModels
from tuner.planning.sources.probes import Probes
from tuner.planning.sources.training import EndOfTraining, Training
from tuner.planning.sources.winner_model import WinnerModel
from tuner.planning.status import SearchStatus
from tuner.planning.trials import STOPPED, RunningAttempt, Trials
from tuner.planning.work import Offer, Turn, Work, WorkSource
from tuner.record.events import (
    AttemptStarted,
    CheckpointSaved,
    Evaluated,
    Event,
    FilesReleased,
    ModelSaved,
    PackingChanged,
    Restarted,
    SearchEnded,
    SeriesChosen,
)
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.spec.search_file import SearchFile
from tuner.spec.space.configs import Candidate
from tuner.storage.store import Store


class Planner:
    """The search's decisions. It takes reports, and answers with attempts and with orders to end them.

    It starts no process and changes no file, so a simulation can use it as it is.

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
        search = spec.settings.search
        trials = Trials(spec, state, write, clock, store)
        self._spec = spec
        self._state = state
        self._write = write
        self._trials = trials
        self._proposer = Proposer(spec, state, trials.method.sampler, trials.method.history, trials.method.study)
        self._safety_net = SafetyNet(
            state, is_on=search.verify and clock is None, is_task=spec.capabilities.leaves_model
        )
        self._builder = AttemptBuilder(spec, state, self._safety_net, trials.method.scheduler)
        self._fail_fast = FailFast(search, state)
        self._training = Training(spec, trials, self._proposer, self._safety_net)
        lost_models = LostModels(trials)
        self._winner_model = WinnerModel(spec, trials, lost_models, store)
        scheduler = trials.method.scheduler
        self._probes = (
            Probes(spec, trials, scheduler.mutator) if isinstance(scheduler, PopulationBasedTraining) else None
        )
        self._sources: list[WorkSource] = [
            FinalEvaluations(trials),
            lost_models,
            *filter(None, [self._probes]),
            self._training,
            EndOfTraining(self._training),
            Confirmer(spec.settings, trials),
            self._winner_model,
            WinnerChecks(spec, trials, self._safety_net),
        ]
        for trial in state.all_trials():
            trials.requeue(trial)
        trials.retention.free_script_files()

    # What workers are to do.

    def next_attempt(self, slot: int) -> Attempt | None:
        """Returns the next attempt for the free worker in this slot, or None if there is nothing for it now."""
        while found := self._next_offer():
            source, accept = found
            if work := accept():
                return self._start(work, source, slot)
        return None

    def can_start(self) -> bool:
        """Returns whether a free worker would get an attempt."""
        return self._next_offer() is not None

    def has_work(self) -> bool:
        """Returns whether any attempt is running or could start."""
        return bool(self._trials.running) or self.can_start()

    def max_useful_workers(self) -> float:
        """Returns how many workers the rest of the search could keep busy."""
        trials = self._trials
        if trials.halted:
            return len(trials.running)
        unfinished = len(trials.running) + len(trials.waiting) + len(trials.at_rungs) + len(trials.awaiting_final)
        useful = max(1, self._training.max_new_trials() + unfinished, trials.limits.reserve.retrainings)
        search = self._spec.settings.search
        if self._probes:
            useful = min(useful, max(search.population, unfinished))
        return min(useful, search.concurrency or useful)

    def look_ahead(self) -> None:
        """Samples the next config now, so that no worker waits for it. The sampler then sees fewer results."""
        self._training.look_ahead()

    # What has happened.

    def on_report(self, attempt: Attempt, report: Report) -> Reply | None:
        """Records the report, and returns what to pass on: an answer, or the one order that the attempt gets."""
        trial = self._state.trial(attempt.number)
        running = self._trials.running[attempt.number]
        running.at = report.at or running.at
        for message in report.messages:
            self._on_message(trial, running, message)
        if report.outcome:
            self._end_attempt(trial, report.outcome)
            return None
        if running.was_told:
            return None
        decision = self._decide(trial, running, is_asking=report.is_asking)
        running.was_told = decision is not None
        if report.question and not decision:
            return answer(report.question, trial, self._state, self._trials.method)
        return decision

    def on_lost_worker(self, attempt: Attempt, cause: Cause, detail: str) -> None:
        """Ends an attempt whose worker has died."""
        trial = self._state.trial(attempt.number)
        self._end_attempt(trial, faults.after_lost_worker(trial, cause, detail))

    def on_wait(self, attempt: Attempt) -> None:
        """Notes that the attempt begins only now, since it had to wait for a new worker."""
        trial = self._state.trial(attempt.number)
        self._builder.note_wait(trial, time.time() - trial.attempts[-1].time)

    def on_pool_changed(self, workers: int) -> None:
        """Notes how many trials can now run at once."""
        self._trials.workers = max(1, workers)

    def on_packing(self, change: PackingChanged) -> None:
        """Records how many trials a card may now run."""
        self._write(change)

    def make_way(self, attempt: Attempt, reason: str) -> Decision | None:
        """Returns the order to pause an attempt for the sake of its card, unless that would lose its training."""
        running = self._trials.running[attempt.number]
        can_pause = self._spec.capabilities.can_pause and self._safety_net.allows_pauses
        if not can_pause or running.source is not self._training or running.was_told or running.trained:
            return None
        running.was_told = True
        checks_resume = self._safety_net.claim_resume_check(self._state.trial(attempt.number))
        return Decision(TrialState.PAUSED, reason, Cause.MADE_WAY, checks_resume)

    # What the user asks for.

    def add(self, candidate: Candidate) -> TrialRecord:
        """Creates a trial for `tuner add`, or raises InputError if it would repeat one."""
        return self._trials.add(self._proposer.add(candidate))

    def on_stop_request(self, trial: TrialRecord) -> None:
        """Takes note of a trial that `tuner stop` has named. One that is running hears of it at its next report."""
        if trial.number not in self._trials.running:
            self._trials.requeue(trial)

    def halt(self, state: SearchState, reason: str) -> None:
        """Ends the search early: nothing more starts, and running trials are told to pause."""
        self._trials.halt(SearchEnded(state=state, reason=reason))

    # How the search stands.

    @property
    def is_halted(self) -> bool:
        return self._trials.halted is not None

    def status(self) -> SearchStatus:
        """Returns the search as it is now."""
        trials = self._trials
        return SearchStatus(
            state=self._state,
            running={number: running.at for number, running in trials.running.items()},
            stopping={number for number, running in trials.running.items() if running.was_told},
            examples=self._state.spent["examples"] + trials.unrecorded("examples"),
            share_used=trials.limits.share_used(),
            seconds_left=trials.limits.seconds_left,
        )

    def ending(self) -> SearchEnded:
        """Returns the search's last event, once there is no more work."""
        if self._trials.halted:
            return self._trials.halted
        if failure := self._winner_model.failure():
            return SearchEnded(state=SearchState.FAILED, reason=failure)
        reason = self._training.reason_for_ending()
        if self._state.winner():
            return SearchEnded(state=SearchState.COMPLETED, reason=reason)
        return SearchEnded(state=SearchState.FAILED, reason=endings.why_no_winner(self._state, reason))

    def _next_offer(self) -> tuple[WorkSource, Offer] | None:
        for source in self._sources:
            if self.is_halted or not self._is_turn_of(source):  # asking the sampler may halt the search
                break
            if source.advance():
                return self._next_offer()
            if offer := source.offer():
                return source, offer
        return None

    def _is_turn_of(self, source: WorkSource) -> bool:
        if source.turn is Turn.AFTER_THE_SEARCH:
            return not any(number in self._state.trials for number in self._trials.running)
        return source.turn is Turn.ANY_TIME or not self._trials.running

    def _start(self, work: Work, source: WorkSource, slot: int) -> Attempt:
        trial = work.trial
        self._trials.dequeue(trial)
        if work.kind is AttemptKind.TRAIN and trial.was_cleaned:
            for restart in faults.restarts_for_lost_weights(trial):
                self._write(restart)
            work = Work.training(trial)
        if work.kind is AttemptKind.TRAIN and trial.current.inherited and not self._builder.checkpoint_for(work):
            reason = "it has no checkpoint left, and its own values cannot replay its parent's curve"
            self._write(Restarted(trial=trial.number, repeat=work.repeat, reason=reason, seed=trial.current.seed))
        self._fail_fast.on_start(trial)
        delay = faults.retry_delay(trial)
        self._write(AttemptStarted(trial=trial.number, repeat=work.repeat, kind=work.kind, slot=slot))
        self._trials.observe(trial)
        attempt = self._builder.build(work, delay, runs_to_its_end=LostModels.runs_to_its_end(trial))
        self._trials.running[trial.number] = RunningAttempt(attempt, source)
        if study := self._trials.method.study:
            study.sync(waiting=trial.number)
            if study.is_slow and not self._trials.is_simulated:  # where thinking takes no time
                self.look_ahead()
        return attempt

    def _on_message(self, trial: TrialRecord, running: RunningAttempt, message: Message) -> None:
        trials = self._trials
        match message:
            case SetUp(seconds):
                trials.method.scheduler.on_setup(seconds)
            case Trained(outcome):
                running.trained = outcome
            case Claim(files):
                self._state.claims[trial.number] = files
            case Flat():
                running.is_flat = True
            case CanResume():
                self._training.on_can_resume()
            case SeriesChosen():
                chosen = self._state.series
                self._write(message)
                trials.observe(trial)
                if self._state.series is not chosen:
                    trials.restart_those_with_other_series()
            case Evaluated() | ModelSaved() | Restarted():
                self._write(message)
                trials.observe(trial)
                trials.retention.trim(trial)
            case CheckpointSaved():
                self._write(message)
                trials.retention.trim(trial)
            case _:
                self._write(message)

    def _decide(self, trial: TrialRecord, running: RunningAttempt, *, is_asking: bool) -> Decision | None:
        """Applies the rules that hold for all work, and leaves the rest to the attempt's source."""
        is_flat = is_asking and running.is_flat
        if is_flat:
            running.is_flat = False
        if halted := self._trials.halted:
            return Decision.pause(halted.reason, Cause.INTERRUPTED)
        if running.attempt.kind is not AttemptKind.TRAIN or running.trained:
            return None
        if trial.was_stopped:
            return Decision(TrialState.PRUNED, STOPPED, Cause.STEERED)
        if is_flat and ends_flat_trial(self._spec, self._state, self._trials.method.reference, trial):
            return Decision(TrialState.PLATEAUED, f"{self._state.objective.metric} stopped changing")
        return running.source.decide(trial, is_asking=is_asking)

    def _end_attempt(self, trial: TrialRecord, outcome: Outcome) -> None:
        trials = self._trials
        running = trials.running.pop(trial.number)
        self._state.claims.pop(trial.number, None)
        if outcome.cause in (Cause.STORAGE, Cause.BAD_SETUP):
            self.halt(SearchState.FAILED, outcome.reason or "")
        outcome = self._training.pruned_if_unable_to_resume(trial, faults.retried_if_transient(trial, outcome))
        length = self._state.length.usual
        self._record_ending(trial, running, outcome)
        if self._state.length.usual is not length:  # every evaluation so far has just got a new fraction
            trials.method.reference.forget()
            for other in self._state.trials.values():
                trials.observe(other)
        self._safety_net.on_attempt_ended(trial)
        trials.requeue(trial)
        trials.retention.free_script_files(after=trial)
        self._training.after_attempt(outcome)
        if self._probes and (reason := self._probes.after_attempt(trial, running.attempt.kind, outcome)):
            self.halt(SearchState.FAILED, reason)
        if trials.method.study:
            trials.method.study.sync()
        if reason := self._fail_fast.reason_to_give_up(trial, owes_final=trial.number in trials.awaiting_final):
            self.halt(SearchState.FAILED, reason)

    def _record_ending(self, trial: TrialRecord, running: RunningAttempt, outcome: Outcome) -> None:
        attempt = running.attempt
        trained = running.trained
        if attempt.kind is AttemptKind.TRAIN:
            may_be_pruned = running.source is self._training and not self._trials.method.reference.protects(trial)
            prunes = may_be_pruned and self._spec.settings.search.halving is not None
            # Whatever befell a final evaluation or a check, the training before it stands.
            self._write(endings.state_change(self._state, trial, attempt.repeat, trained or outcome, prunes=prunes))
            if outcome.damaged_path and not trained:
                self._write(FilesReleased(trial=trial.number, paths=[outcome.damaged_path]))

        has_checked = attempt.kind is AttemptKind.CHECK or (trained and trained.state is TrialState.PAUSED)
        failure: Event | None = None
        if has_checked:
            if outcome.cause is not Cause.INTERRUPTED:  # an interrupted check runs when the search is resumed
                failure = self._safety_net.skipped_check(trial, attempt, outcome.reason)
        elif trained or attempt.kind is AttemptKind.FINAL:
            failure = endings.failed_final(trial, attempt.repeat, outcome)
        if failure:
            self._write(failure)
