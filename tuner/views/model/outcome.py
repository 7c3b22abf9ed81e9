"""Sentences that put a run's winner in context."""

from __future__ import annotations

from tuner.errors import suggest
from tuner.record.confirmation import CONFIDENCE, Confirmation, Estimate
from tuner.record.state import RunState
from tuner.record.text import (
    counted,
    listed,
    number_text,
    numbers_text,
    one_line,
    rungs_text,
    score_text,
    trained_text,
)
from tuner.record.trials import TrialRecord
from tuner.views.model.population import has_population, population_sentences
from tuner.views.model.trials import are_level


def signed_text(number: float) -> str:
    """Returns a change with its sign, as in `+0.012`."""
    text = number_text(number, 4)
    return text if number < 0 else f"+{text}"


def _with_interval(text: str, estimate: Estimate, sign: int = 1) -> str:
    if estimate.interval is None:
        return text
    low, high = sorted(sign * end for end in estimate.interval)
    return f"{text} ({CONFIDENCE:.0%} interval {number_text(low, 4)} to {number_text(high, 4)})"


def _tie(state: RunState, winner: TrialRecord) -> list[str]:
    rivals = [trial for trial in state.trials.values() if trial.has_every_repeat and not state.unmet(trial)]
    tied = [trial.number for trial in rivals if are_level(trial.score, winner.score)]
    if len(tied) < 2:
        return []
    return [f"{counted(len(tied), 'trial')} tie for first: {numbers_text(tied)}."]


def _baseline_label(baseline: TrialRecord) -> str:
    if not baseline.may_be_baseline:
        return f"{one_line(baseline.label)} (the first that was fully trained)"
    return one_line(baseline.label).removesuffix(" (baseline)")


def _first_trained(state: RunState) -> TrialRecord | None:
    """Returns the reference trial, which is the baseline of a search whose file gives no config of its own."""
    return next((trial for trial in state.trials.values() if trial.state.is_trained), None)


def gain_over_baseline(state: RunState) -> float | None:
    """Returns the winner's score less the baseline's, on fresh seeds if it was confirmed, or None if unknown."""
    winner = state.winner()
    if winner is None or has_population(state):
        return None
    confirmation = state.confirmation
    if confirmation and confirmation.winner and confirmation.baseline:
        gain = confirmation.gain(confirmation.winner, over=confirmation.baseline)
        return state.objective.sign * gain.mean + 0.0 if gain else None  # adding zero takes the sign off -0.0
    baseline = state.baseline() or _first_trained(state)
    if baseline is None or not (baseline.state.is_trained and baseline.has_every_repeat):
        return None
    if baseline.score is None or winner.score is None:
        return None
    return winner.score - baseline.score


def _against_baseline(state: RunState, winner: TrialRecord) -> list[str]:
    baseline = state.baseline() or _first_trained(state)
    if baseline is None or len(state.trials) == 1:
        return []
    label = _baseline_label(baseline)
    if baseline is winner:
        rivals = "trial that meets the conditions" if state.tradeoffs.conditions else "trial"
        return [f"No {rivals} beat the baseline, {label}."]
    if baseline.score is None or winner.score is None:
        return [f"The baseline, {label}, has no score to compare with ({baseline.state})."]
    if not (baseline.state.is_trained and baseline.has_every_repeat):
        return [
            f"The baseline, {label}, is not fully trained ({baseline.state} at {trained_text(baseline)}), "
            "so the gain over it is unknown. search.confirm would measure it."
        ]
    if are_level(winner.score, baseline.score):
        return [f"Level with {label}, the baseline."]
    gain = signed_text(winner.score - baseline.score)
    return [f"{gain} against the baseline, {label}, which scored {score_text(baseline.score)}."]


def _confirmed(state: RunState, confirmation: Confirmation) -> list[str]:
    winner = confirmation.winner
    if winner is None or winner.estimate is None:
        return ["No finalist held up when it was retrained on fresh seeds, so this winner is not confirmed."]
    scored = sum(score is not None for score in winner.scores)
    mean = _with_interval(score_text(winner.estimate.mean), winner.estimate)
    metric = one_line(state.objective.metric)
    sentences = [f"Confirmed on {counted(scored, 'fresh seed')}: the mean {metric} is {mean}."]
    if scored > 1 and not winner.varies_with_seed:
        sentences = [
            f"The {metric} is {mean} on each of {scored} fresh seeds, so this says nothing about luck. "
            "If the code sets a fixed seed of its own, remove that."
        ]
    if crashes := len(winner.scores) - scored:
        sentences.append(f"It crashed on {counted(crashes, 'other seed')}.")
    if confirmation.baseline is winner:
        sentences.append("The baseline is the winner.")
    elif confirmation.baseline and (gain := confirmation.gain_over_baseline(winner)):
        sign = state.objective.sign  # a gain is shown as the change in the metric
        change = _with_interval(signed_text(sign * gain.mean), gain, sign)
        sentences.append(f"{change} against the baseline, {_baseline_label(confirmation.baseline.trial)}.")
    if tied := confirmation.tied():
        leaders = numbers_text([finalist.trial.number for finalist in (winner, *tied)])
        sentences.append(f"Trials {leaders} cannot be told apart on these seeds.")
    return sentences


def _tradeoffs(state: RunState) -> list[str]:
    sentences = []
    breaking = [trial for trial in state.trials.values() if trial.score is not None and state.unmet(trial)]
    if breaking:
        broken = dict.fromkeys(condition for trial in breaking for condition in state.unmet(trial))
        conditions = one_line(listed([str(condition) for condition in state.tradeoffs.conditions or broken]))
        sentences.append(f"{counted(len(breaking), 'trial')} cannot win, since a winner has to meet {conditions}.")
    if state.tradeoffs.also and (front := [trial.number for trial in state.front()]):
        metrics = [state.objective.metric, *(objective.metric for objective in state.tradeoffs.also)]
        members = f"{counted(len(front), 'trial')}: {numbers_text(front)}"
        sentences.append(f"The Pareto front of {one_line(listed(metrics))} has {members}.")
    return sentences


def _unused_keys(state: RunState) -> list[str]:
    """Names the keys that a trial was given, and that its Optuna objective has asked for in no trial."""
    asked = state.study.space
    trained = [trial for trial in state.trials.values() if asked and trial.state.is_trained]
    unused = {key: trial for trial in trained for key in trial.origin.params if key not in asked}
    return [
        one_line(f"The objective never asked for {key!r}, which {trial.label} was given. {suggest(key, asked)}", 300)
        for key, trial in unused.items()
    ]


def outcome_sentences(state: RunState) -> list[str]:
    """Returns what there is to say about ties, the baseline, a confirmation, conditions and the Pareto front."""
    winner = state.winner()
    if winner is None:
        return _tradeoffs(state)
    if has_population(state):  # which has no baseline, since any trial may be replaced
        return [*_tie(state, winner), *population_sentences(state, winner), *_tradeoffs(state)]
    rungs = [rungs_text(state.rungs)] if state.rungs and state.rungs.dropped else []
    if confirmation := state.confirmation:
        return [*_confirmed(state, confirmation), *_tradeoffs(state), *rungs, *_unused_keys(state)]
    return [*_tie(state, winner), *_against_baseline(state, winner), *_tradeoffs(state), *rungs, *_unused_keys(state)]
