"""Trials and checks as the JSON that commands print. Programs rely on these keys."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from tuner.record.confirmation import Confirmation, Finalist
from tuner.record.events import Checked
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.record.values import as_json


def trial_summary(state: RunState, trial: TrialRecord) -> dict[str, Any]:
    """Returns a trial as `tuner status --json` lists it."""
    final = trial.repeats[state.best_repeat(trial)].final
    summary = {
        "number": trial.number,
        "name": trial.name,
        "state": str(trial.state),
        "reason": trial.reason,
        "params": as_json(trial.params),
        "config": as_json(state.config(trial)),
        "score": trial.score,
        "scores": trial.scores,
        "final": final.metrics if final else None,
    }
    if trial.device:
        summary["device"] = trial.device
    if trial.passed_over:
        summary["passed_over"] = trial.passed_over
    if trial.traceback:
        summary["traceback"] = trial.traceback
    if restarts := [restart for restart in trial.restarts if not restart.event.is_rescored]:
        summary["restarts"] = [
            {"reason": restart.event.reason, "seed": restart.event.seed, "scores": restart.scores}
            for restart in restarts
        ]
    if len(trial.repeats) > 1:
        summary["spread"] = trial.spread
        summary["repeats"] = [
            {"seed": repeat.seed, "score": repeat.score, "scores": repeat.scores} for repeat in trial.repeats
        ]
    if state.tradeoffs:
        metrics = trial.metrics
        summary["metrics"] = {name: metrics.get(name) for name in state.tradeoffs.metrics}
        summary["metrics"][state.objective.metric] = trial.score
    if state.tradeoffs.conditions:
        summary["unmet"] = [str(condition) for condition in state.unmet(trial)]
    if any(trial.number in started.finalists for started in state.rounds):
        confirmation = state.last_complete_round()
        if confirmation and (finalist := confirmation.finalist(trial)):
            summary["confirmed"] = _finalist_summary(confirmation, finalist)
    return summary


def model_summary(state: RunState, trial: TrialRecord) -> dict[str, Any]:
    """Returns a trial with the results of the training whose weights stand for it, which may be a retraining."""
    summary = trial_summary(state, trial)
    model = state.model_of(trial)
    if model is not trial:
        summary |= trial_summary(state, model)
        summary |= {"number": trial.number, "name": trial.name, "weights_from": model.number}
    return summary


def _finalist_summary(confirmation: Confirmation, finalist: Finalist) -> dict[str, Any]:
    estimate = finalist.estimate
    gain = confirmation.gain_over_baseline(finalist)
    summary = {
        "mean": finalist.mean,
        "interval": as_json(estimate and estimate.interval),
        "scores": finalist.scores,
        "seeds": confirmation.seeds,
        "gain": gain and as_json(gain._asdict()),
    }
    if finalist is confirmation.winner:
        summary["tied_with"] = [rival.trial.number for rival in confirmation.tied()]
    return summary


def objective_summary(state: RunState) -> dict[str, Any]:
    """Returns the objective as `tuner status --json` shows it."""
    summary = asdict(state.objective)
    if state.series:
        summary["series"] = {"name": state.series.name, "source": state.series.source, "sample": state.series.sample}
    if state.tradeoffs.also:
        summary["also"] = [{"metric": each.metric, "mode": each.mode} for each in state.tradeoffs.also]
    if state.tradeoffs.conditions:
        summary["subject_to"] = [str(condition) for condition in state.tradeoffs.conditions]
    return summary


def follow_up_summary(state: RunState) -> dict[str, Any]:
    """Returns the fields of a status that only a run with further objectives or a confirmation has."""
    summary: dict[str, Any] = {}
    if state.tradeoffs.also:
        summary["front"] = [trial.number for trial in state.front()]
    if state.retrainings:
        summary["retrainings"] = [
            {**trial_summary(state, each), "confirms": each.origin.confirms, "seed": each.origin.seeds[0]}
            for each in state.retrainings.values()
        ]
    return summary


def check_summary(check: Checked) -> dict[str, Any]:
    """Returns a check of the safety net as `tuner status --json` lists it."""
    return {
        "kind": str(check.kind),
        "trial": check.trial,
        "outcome": str(check.outcome),
        "message": check.message,
        "attributes": check.attributes,
    }
