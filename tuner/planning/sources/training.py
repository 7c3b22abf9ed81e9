"""The search's own trials: the sampler proposes them, the scheduler orders them, and the limits end them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tuner.core.decisions import Decision, Outcome
from tuner.core.states import AttemptKind, Cause, TrialState
from tuner.methods.schedulers.base import Backlog, Fork, Resume, SchedulingContext
from tuner.planning.proposer import Proposer
from tuner.planning.safety_net import SafetyNet
from tuner.planning.trials import Trials
from tuner.planning.work import Offer, Turn, Work, WorkSource
from tuner.record.events import RungsChanged
from tuner.record.trials import TrialRecord
from tuner.spec.search_file import SearchFile


def _replaced(number: int, fork: Fork) -> str:
    return f"replaced by trial {number}, which starts from {fork.parent.label}"


class Training(WorkSource):
    """Starts, pauses, resumes and prunes the search's trials.

    Args:
        spec: The search file.
        trials: The run's trials.
        proposer: Finds the config of each new trial.
        safety_net: Knows whether checkpoints can be relied on.
    """

    def __init__(self, spec: SearchFile, trials: Trials, proposer: Proposer, safety_net: SafetyNet) -> None:
        self._search = spec.settings.search
        self._can_always_pause = spec.capabilities.can_pause
        self._trials = trials
        self._state = trials.state
        self._limits = trials.limits
        self._scheduler = trials.method.scheduler
        self._proposer = proposer
        self._safety_net = safety_net
        self._reads_checkpoints = False

    def offer(self) -> Offer | None:
        if not self._may_train():
            return None
        backlog = Backlog(
            waiting=[self._trials.waiting[number] for number in sorted(self._trials.waiting)],
            at_rungs=self._trials.at_rungs.values(),
            can_start_trial=self._limits.trials_left > 0 and not self._proposer.is_exhausted,
            has_listed_runs=self._proposer.has_runs_left,
        )
        action = self._scheduler.next_action(backlog, self._context())
        if action is None:
            return None
        if isinstance(action, Resume):
            if action.trial.number in self._trials.at_rungs and self._safety_net.checking is not None:
                return None  # until it is known whether a checkpoint can be relied on
            return lambda: Work.training(action.trial)
        if isinstance(action, Fork):
            return lambda: Work.training(self._fork(action))
        if self._proposer.has_next() or self._proposer.fill_gap():
            return self._create_trial
        return self.offer() if self._proposer.is_exhausted else None  # otherwise, the sampler needs more time

    def decide(self, trial: TrialRecord, *, is_asking: bool) -> Decision | None:
        if reason := self._limits.reason_to_stop_now():
            return Decision.pause(f"the search {reason}", Cause.LIMIT)
        if self._is_out_of_budget(trial, is_asking=is_asking):
            return Decision.pause(f"the search reached the budget of {self._search.budget}", Cause.LIMIT)
        if is_asking:
            return self._ask_scheduler(trial)
        return None

    def on_can_resume(self) -> None:
        """Notes that code with its own loop reads its checkpoints."""
        self._reads_checkpoints = True

    def look_ahead(self) -> None:
        """Samples the next config now, so that no worker waits for it. The sampler then sees fewer results."""
        if self._trials.method.study and self._trials.workers == 1:
            return  # so that it suggests what it would in `study.optimize`
        if self._limits.trials_left > 0 and not self._proposer.has_runs_left:
            self._proposer.has_next()

    def max_new_trials(self) -> float:
        """Returns an upper bound on the number of trials that are still to start."""
        if self._limits.reason_to_stop_now():
            return 0
        return max(0, min(self._limits.trials_left, self._proposer.max_left))

    def reason_for_ending(self) -> str:
        """Returns why there is nothing more to train."""
        if reason := self._limits.reason_to_stop_now():
            return reason
        if (
            self._search.method == "pbt"
            and not self._trials.waiting
            and not self._trials.at_rungs
            and self._may_train()
        ):
            return "the population has trained to its end"
        if not self._proposer.is_exhausted or self._trials.waiting or self._trials.at_rungs:
            return f"reached {self._limits.nearest()}"
        if self._search.method == "queue":
            return "every run is done"
        if (study := self._trials.method.study) and study.is_stopped:
            return "the Optuna study was stopped, by its sampler or its objective"
        return "the space is exhausted, so every config has been tried"

    def pruned_if_unable_to_resume(self, trial: TrialRecord, outcome: Outcome) -> Outcome:
        """A limit prunes a trial that could only start over. An interrupted one stays paused, and is replayed."""
        if self._can_always_pause or outcome.cause is not Cause.LIMIT or trial.score is None:
            return outcome
        if trial.is_retraining:  # an early score would count in its finalist's mean
            return outcome
        if self._state.is_stopping:  # `tuner stop` is an interruption, and no verdict
            return outcome
        if self._reads_checkpoints and trial.latest_checkpoint(trial.repeat):
            return outcome
        return replace(outcome, state=TrialState.PRUNED)

    def after_attempt(self, outcome: Outcome) -> None:
        """Records what a finished curve has shown of the rungs, and prunes the paused trials that have no room."""
        rungs = self._trials.method.rungs
        if rungs and outcome.state.is_trained:
            dropped, kept = rungs.verdicts()
            if len(dropped) != len(self._state.rungs.dropped if self._state.rungs else ()):
                self._trials.write(RungsChanged(dropped=dropped, kept=kept))
        for trial in self._scheduler.surplus(self._trials.at_rungs.values(), self._context()):
            self._trials.prune(trial)

    def prune_the_rest(self) -> bool:
        """Prunes the trials that were never promoted, and returns whether there were any.

        Where a budget or a timeout has ended the search, they stay paused so that a larger one can resume them.
        """
        if not self._trials.at_rungs or not self._may_train() or self._scheduler.is_finishing(self._context()):
            return False
        for _, trial in sorted(self._trials.at_rungs.items()):
            self._trials.prune(trial)
        return True

    def _create_trial(self) -> Work:
        created = self._proposer.take()
        self._trials.write(created)
        return Work.training(self._state.trials[created.trial])

    def _fork(self, fork: Fork) -> TrialRecord:
        if fork.replaces:  # first, so that a kill in between leaves a vacancy and not a trial too many
            self._trials.prune(fork.replaces, _replaced(self._state.next_number, fork))
        return self._trials.add(self._proposer.fork(fork.parent, fork.candidate))

    def _may_train(self) -> bool:
        return not self._limits.reason_to_stop_now() and self._limits.has_budget_beside(self._in_training())

    def _in_training(self) -> Iterator[TrialRecord]:
        for number, running in self._trials.running.items():
            if running.attempt.kind is AttemptKind.TRAIN:
                yield self._state.trial(number)

    def _is_out_of_budget(self, trial: TrialRecord, *, is_asking: bool) -> bool:
        budget = self._search.budget
        if budget is None:
            return False
        if is_asking:
            return not self._limits.has_budget_beside(other for other in self._in_training() if other is not trial)
        return self._trials.unrecorded(budget.unit) > self._limits.budget_left and self._state.winner() is not None

    def _context(self, *, can_pause: bool = True) -> SchedulingContext:
        workers = self._trials.workers
        can_pause = can_pause and self._safety_net.allows_pauses
        room = self._trials.retention.room_for_pauses(workers) if can_pause else 0
        return SchedulingContext(workers=workers, can_pause=can_pause, room_for_pauses=room)

    def _ask_scheduler(self, trial: TrialRecord) -> Decision | None:
        if self._scheduler.needs_pauses and (obstacle := self._obstacle_to_pauses(trial)):
            reason = f"`method: {self._search.method}` starts trials from others' checkpoints, but {obstacle}"
            return Decision(TrialState.FAILED, reason, Cause.BAD_SETUP)
        context = self._context(can_pause=self._can_pause_now(trial))
        decision = self._scheduler.on_result(trial, context)
        if isinstance(decision, Fork):
            if self._limits.trials_left <= 0:
                return None
            return Decision(TrialState.PRUNED, _replaced(self._fork(decision).number, decision))
        if decision is None or not decision.is_pause:
            return decision
        if not context.can_pause:
            return replace(decision, state=TrialState.PRUNED)
        return replace(decision, checks_resume=self._safety_net.claim_resume_check(trial))

    def _obstacle_to_pauses(self, trial: TrialRecord) -> str | None:
        if not self._safety_net.allows_pauses:
            return "the resume check has failed. Fix what its warning names, or set search.verify to false"
        if not self._can_always_pause and not self._reads_checkpoints and trial.current.at.steps:
            return "this code reads none. Load it from tuner.get_checkpoint(), and pass one to tuner.report"
        return None

    def _can_pause_now(self, trial: TrialRecord) -> bool:
        """Returns whether the trial could resume from its latest evaluation."""
        if self._can_always_pause:
            return True
        checkpoint = trial.latest_checkpoint(trial.repeat)
        return self._reads_checkpoints and checkpoint is not None and checkpoint.at.epochs == trial.current.at.epochs


class EndOfTraining(WorkSource):
    """Closes the search's training, so that the sources after it see final standings. It needs no worker."""

    turn = Turn.AFTER_THE_SEARCH

    def __init__(self, training: Training) -> None:
        self._training = training

    def advance(self) -> bool:
        return self._training.prune_the_rest()
