"""Which trials lead: the ranking, the winner, the Pareto front, and the weights that stand for each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tuner.core.conditions import Condition
from tuner.core.objective import Objective
from tuner.core.states import TrialState
from tuner.core.tradeoffs import Tradeoffs
from tuner.record import events
from tuner.record.confirmation import Confirmation, Finalist
from tuner.record.results import Result, result_of
from tuner.record.trials import KeptFile, TrialRecord

UNKNOWN_OBJECTIVE = Objective("score", "unknown")


class Standings:
    """The part of a run's state that ranks its trials. `RunState` fills it from the ledger, and it only reads."""

    def __init__(self) -> None:
        self.drivers: list[events.DriverStarted] = []
        self.trials: dict[int, TrialRecord] = {}
        self.retrainings: dict[int, TrialRecord] = {}  # of `search.confirm`; numbered along with the trials
        self.rounds: list[events.ConfirmationStarted] = []
        self.objective = UNKNOWN_OBJECTIVE
        self.tradeoffs = Tradeoffs()
        self.returns_other_scores = False  # a function has returned another score than its reports gave
        self.saves_models = False  # some evaluation has had weights
        self.saves_other_scores = False  # a whole training has had no files for the score of its curve

    def standing(self, trial: TrialRecord) -> tuple[Any, ...]:
        """Returns a key that sorts the best first."""
        has_no_score, badness = self.objective.sort_key(trial.score)
        if not self.drivers:
            return has_no_score, False, False, False, 0, trial.number
        is_passed_over = trial.passed_over is not None
        is_partial = not self.has_whole_score(trial)
        return has_no_score, bool(self.unmet(trial)), is_passed_over, is_partial, badness, trial.number

    def has_whole_score(self, trial: TrialRecord) -> bool:
        """Returns whether the trial's score is all there. One that is not does not compete with one that is.

        A mean over some of the folds is not, nor one over fewer than `mean_of_last` evaluations, nor a report of a
        function that goes on to return something else. Nor is the best score of a trial that was pruned before it
        saved, where whole trainings have shown that the model comes with another score.
        """
        first = trial.repeats[0]
        if not trial.has_every_repeat:
            return False
        if self.returns_other_scores and not first.running.has_returned:
            return first.ended is TrialState.COMPLETED
        if self.saves_other_scores and not first.ended and not (first.scored and first.scored.weights):
            return False
        return not first.running.is_partial or first.ended is not None

    def unmet(self, trial: TrialRecord) -> list[Condition]:
        """Returns the conditions that keep the trial from winning: of `objective.subject_to`, and Optuna's."""
        broken = [Condition(name, "<=", 0.0) for name, value in trial.constraints.items() if value > 0]
        if not self.tradeoffs.conditions:
            return broken
        return self.tradeoffs.unmet(trial.metrics) + broken

    def ranked(self, trials: Iterable[TrialRecord] | None = None) -> list[TrialRecord]:
        """Returns these trials, or all, with the best first. Confirmed trials lead, in the order of their means."""
        if trials is None:
            trials = self.trials.values()
        ranked = sorted(trials, key=self.standing)
        if confirmation := self.confirmation:
            places = {finalist.trial.number: place for place, finalist in enumerate(confirmation.ranked())}
            ranked.sort(key=lambda trial: places.get(trial.number, len(places)))
        return ranked

    def winner(self) -> TrialRecord | None:
        """Returns the trial with the best confirmed mean or, without a confirmation, the leader."""
        confirmation = self.confirmation
        if confirmation and (finalist := confirmation.winner):
            return finalist.trial
        return self.leader()

    def leader(self) -> TrialRecord | None:
        """Returns the trial with the best score so far, among those that meet the conditions."""
        if not self.drivers:
            return None  # the line with the objective is damaged, and a guess could pick the worst trial
        best = min(self.trials.values(), key=self.standing, default=None)
        if best is None or best.score is None or self.unmet(best):
            return None
        return best

    def population_progress(self) -> float:
        """Returns the shares of a whole training, added up over the trials that have not crashed or been pruned."""
        members = (trial for trial in self.trials.values() if trial.state.is_trained or not trial.state.is_finished)
        return sum(trial.progress for trial in members)

    def baseline(self) -> TrialRecord | None:
        """Returns the trial named `baseline`, or else the first that the user listed."""
        listed = [trial for trial in self.trials.values() if trial.may_be_baseline]
        return min(listed, key=lambda trial: trial.name != "baseline", default=None)

    def objective_values(self, trial: TrialRecord) -> tuple[float, ...] | None:
        """Returns its score and further objectives, signed so that higher is better, or None if any is unknown."""
        further = self.tradeoffs.further_values(trial.metrics)
        if trial.score is None or further is None:
            return None
        return self.objective.signed(trial.score), *further

    def front(self, trials: Iterable[TrialRecord] | None = None) -> list[TrialRecord]:
        """Returns the Pareto front of these trials, or of all, with the best score first."""
        from tuner.core.front import pareto_front  # reading a run with one objective need not wait for NumPy

        if trials is None:
            trials = self.trials.values()
        points = {}
        for trial in trials:
            values = self.objective_values(trial)
            if values and trial.has_every_repeat and not self.unmet(trial):
                points[trial.number] = values
        return [self.trials[number] for number in pareto_front(points)]

    def results_of(self, started: events.ConfirmationStarted) -> Confirmation:
        """Returns a round of confirmation as it stands. Rounds share the retrainings that they have in common."""
        retrainings = {(other.origin.confirms, other.origin.seeds[0]): other for other in self.retrainings.values()}
        finalists = {
            number: Finalist(self.trials[number], [retrainings.get((number, seed)) for seed in started.seeds])
            for number in started.finalists
            if number in self.trials
        }
        baseline = None if started.baseline is None else finalists.get(started.baseline)
        return Confirmation(list(finalists.values()), baseline, started.seeds, self.objective, self.tradeoffs)

    def last_complete_round(self) -> Confirmation | None:
        """Returns the latest round of confirmation whose retrainings have all finished."""
        for started in reversed(self.rounds):
            confirmation = self.results_of(started)
            if confirmation.is_complete:
                return confirmation
        return None

    @property
    def confirmation(self) -> Confirmation | None:
        """The round that decides the winner. A round stops counting if a later trial outscores all its finalists."""
        confirmation = self.last_complete_round()
        if confirmation is None:
            return None
        leader = self.leader()
        if leader is None or not confirmation.finalist(leader):
            return None
        return confirmation

    def model_of(self, trial: TrialRecord) -> TrialRecord:
        """Returns the training whose weights stand for a trial.

        That is the trial itself, unless it was stopped early or has lost its weights, and has been retrained.
        """
        if trial.state.is_trained and not trial.has_lost_weights:
            return trial
        retrainings = [other for other in self.retrainings.values() if other.origin.confirms == trial.number]
        whole = [other for other in retrainings if other.state.is_trained and not other.has_lost_weights]
        return min(whole, key=self.standing, default=trial)

    def best_repeat(self, trial: TrialRecord) -> int:
        """Returns the index of the repeat whose weights stand for the trial."""
        if len(trial.repeats) == 1:
            return 0
        scored = [index for index, repeat in enumerate(trial.repeats) if repeat.score is not None]
        ended = [index for index in scored if trial.repeats[index].ended]
        return min(ended or scored, key=lambda index: self.objective.sort_key(trial.repeats[index].score), default=0)

    def result(self, trial: TrialRecord, repeat: int | None = None) -> Result:
        """Returns the model that stands for the trial, or for one of its repeats, with the score that it earned."""
        training = self.model_of(trial)
        return result_of(training, self.best_repeat(training) if repeat is None else repeat)

    def best_weights(self, trial: TrialRecord) -> KeptFile | None:
        """Returns the weights that stand for the trial, if the run has them."""
        return self.result(trial).weights
