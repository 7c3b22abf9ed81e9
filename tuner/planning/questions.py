"""Answers what the trial of an Optuna objective asks while it runs."""

from __future__ import annotations

from tuner.methods.factory import Method
from tuner.planning.messages import Answer, Question, ReadStudy, ShouldPrune, Suggest
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord


def answer(question: Question, trial: TrialRecord, state: RunState, method: Method) -> Answer | None:
    """Returns the answer, or None while the sampler is still working on it."""
    match question:
        case Suggest(name, dimension):
            if name not in trial.suggested and (trial.is_retraining or method.study is None):
                return Answer({})
            if name not in trial.suggested and method.study:
                try:
                    method.study.suggest_value(trial, name, dimension)
                except ValueError as error:
                    return Answer(error=str(error))
            return Answer({name: trial.params[name]}) if name in trial.suggested else None
        case ShouldPrune():
            is_judged = trial.repeat == 0 and not trial.is_retraining  # later repeats would report the same steps
            return Answer(is_judged and method.pruner is not None and method.pruner.should_prune(trial))
        case ReadStudy():
            from tuner.methods.optuna.frozen import frozen_trial, suggested_params

            trials = [frozen_trial(state, other, suggested_params(other)) for other in state.trials.values()]
            return Answer((trials, state.study.user_attrs))
