"""`search.confirm`: retrains the best few configs and the baseline on fresh seeds that they share.

The best of many noisy scores is partly luck (Cawley and Talbot 2010). New seeds give an estimate without that bias,
and sharing them makes the comparison a paired one.
"""

from __future__ import annotations

import heapq
from dataclasses import replace

from tuner.core.decisions import Decision
from tuner.core.seeds import derived_seed
from tuner.core.states import Cause, TrialState
from tuner.planning.faults import restarts_for_lost_weights
from tuner.planning.trials import Trials
from tuner.planning.work import Offer, Turn, Work, WorkSource
from tuner.record.confirmation import Confirmation, Finalist
from tuner.record.events import ConfirmationStarted
from tuner.record.trials import TrialRecord
from tuner.spec.settings.blocks import Settings


class Confirmer(WorkSource):
    """Hands out the retrainings once the search is over. The search's limits and rungs do not apply to them.

    A retraining is recorded like a trial, so it trains, checkpoints and resumes like one, whatever runs it.

    Args:
        settings: The search file's settings.
        trials: The run's trials.
    """

    turn = Turn.AFTER_THE_SEARCH

    def __init__(self, settings: Settings, trials: Trials) -> None:
        self._search = settings.search
        self._confirm = settings.search.confirm
        self._folds = settings.repeats.folds or 1
        self._state = trials.state
        self._write = trials.write
        self._reserve = trials.limits.reserve

    def offer(self) -> Offer | None:
        due = self._due_round()
        if due is None or (self._is_under_way(due) and not self._next_of(self._state.results_of(due))):
            return None
        return lambda: self._next_retraining(due)

    def decide(self, trial: TrialRecord, *, is_asking: bool) -> Decision | None:
        if self._state.is_stopping:
            return Decision.pause("the search was stopped by `tuner stop`", Cause.LIMIT)
        return None

    def _next_retraining(self, due: ConfirmationStarted) -> Work | None:
        """Begins the round if it is new. It may turn out to have all that it needs already."""
        confirmation = self._state.results_of(due)
        if not self._is_under_way(due):
            self._write(due)
            for finalist in confirmation.finalists:
                self._regain_weights(finalist)
        found = self._next_of(confirmation)
        if found is None:
            return None
        finalist, index = found
        return Work.training(finalist.retrainings[index] or self._create(finalist.trial, due.seeds[index]))

    def _due_round(self) -> ConfirmationStarted | None:
        """Returns the round that the trials so far call for."""
        state = self._state
        if self._confirm is None or state.is_stopping:
            return None
        eligible = [trial for trial in state.trials.values() if trial.score is not None and not state.unmet(trial)]
        finalists = [trial.number for trial in heapq.nsmallest(self._confirm.top, eligible, key=state.standing)]
        if not finalists:
            return None
        baseline = None
        if (listed := state.baseline()) and not listed.state.has_crashed:
            baseline = listed.number
            finalists = list(dict.fromkeys([*finalists, baseline]))
        seeds = [derived_seed(self._search.seed, "confirm", index) for index in range(self._confirm.seeds)]
        return ConfirmationStarted(finalists=finalists, baseline=baseline, seeds=seeds, reserved=self._reserve.planned)

    def _is_under_way(self, due: ConfirmationStarted) -> bool:
        if not self._state.rounds:
            return False
        latest = self._state.rounds[-1]
        return set(latest.finalists) == set(due.finalists) and latest.seeds == due.seeds

    @staticmethod
    def _next_of(confirmation: Confirmation) -> tuple[Finalist, int] | None:
        """Returns the finalist and the index of the seed that are next. All finalists take one seed before the next."""
        for index in range(len(confirmation.seeds)):
            for finalist in confirmation.finalists:
                retraining = finalist.retrainings[index]
                if retraining is None or retraining.state is TrialState.PAUSED:
                    return finalist, index
        return None

    def _create(self, trial: TrialRecord, seed: int) -> TrialRecord:
        number = self._state.next_number
        seeds = [seed + fold for fold in range(self._folds)]
        from_scratch = replace(trial.origin, parent=None)
        self._write(replace(from_scratch, trial=number, source="confirm", seeds=seeds, confirms=trial.number))
        return self._state.retrainings[number]

    def _regain_weights(self, finalist: Finalist) -> None:
        """Trains a retraining again if it would give the finalist's only weights, which went after an earlier round."""
        model = self._state.model_of(finalist.trial)
        if not finalist.is_complete or (model.state.is_trained and not model.has_lost_weights):
            return
        trained = [training for training in finalist.retrainings if training and training.state.is_trained]
        if trained:
            for restart in restarts_for_lost_weights(min(trained, key=self._state.standing)):
                self._write(restart)
