"""A trial as every view shows it: a row for a table, and the details behind that row."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tuner.core.conditions import Condition
from tuner.core.states import TrialState
from tuner.record.confirmation import Estimate
from tuner.record.events import Numbers
from tuner.record.state import RunState
from tuner.record.text import listed, one_line, trained_text
from tuner.record.trials import TrialRecord
from tuner.views.analysis.values import TrialValues

SAME_SCORE = 1e-6  # a smaller relative difference is the rounding of 32-bit floats


@dataclass(slots=True)
class TrialRow:
    """What a table shows of a trial."""

    number: int
    name: str | None
    label: str  # such as `trial 4 (baseline)`
    parent: int | None  # the trial from whose checkpoint it started
    state: TrialState
    reason: str | None
    score: float | None
    spread: float | None  # the score's standard deviation over the repeats
    confirmed: float | None  # the mean on fresh seeds, of a finalist of `search.confirm`
    metrics: Numbers  # those of further objectives and of conditions
    params: dict[str, Any]  # the values that were tuned
    values: dict[str, Any]  # those, and the base's for the keys that other trials tuned
    progress: float | None  # the share of its training that is done, if it has a length
    trained: str  # that share, or else the count of its reports, as text
    evaluations: int
    seconds: float  # of training
    peak_bytes: int | None  # of its own memory on a GPU, if that is known
    is_on_front: bool
    unmet: list[str]  # the conditions of `objective.subject_to` that it fails
    note: str  # a few words, if it cannot win, is on the Pareto front or has a parent


@dataclass(slots=True)
class RepeatScores:
    """One fold or seed of a trial."""

    seed: int
    score: float | None
    scores: list[float | None]


@dataclass(slots=True)
class Restart:
    """A new start of a trial, with the scores that it had before."""

    reason: str
    seed: int | None  # None if it went back to a checkpoint
    scores: list[float | None]


@dataclass(slots=True)
class FreshSeedScores:
    """How a finalist of `search.confirm` did when it was retrained."""

    mean: float | None
    interval: tuple[float, float] | None
    scores: list[float | None]
    seeds: list[int]
    gain: Estimate | None  # over the baseline
    tied_with: list[int] | None  # only the winner has these


@dataclass(slots=True)
class TrialDetails:
    """All that is shown of one trial. It holds a copy of the whole config, so a table does without it."""

    row: TrialRow
    created_at: float
    config: dict[str, Any]
    loop: dict[str, Any]
    scores: list[float | None]  # of each evaluation, repeat after repeat
    repeats: list[RepeatScores]
    restarts: list[Restart]
    final: Numbers | None  # the metrics of the final evaluation
    fresh_seeds: FreshSeedScores | None
    trainable_parameters: int | None
    device: str | None
    passed_over: str | None  # why it cannot win
    traceback: str | None


def are_level(first: float | None, second: float | None) -> bool:
    """Returns whether two scores are the same, but for rounding."""
    if first is None or second is None:
        return False
    return math.isclose(first, second, rel_tol=SAME_SCORE)


def ranks(rows: Iterable[TrialRow]) -> list[int | None]:
    """Returns the rank of each row, given the best first. Rows that tie share one, and one that cannot win has none."""
    found: list[int | None] = []
    previous = None
    for place, row in enumerate(rows, 1):
        if row.score is None or row.unmet:
            found.append(None)
        elif previous and previous.confirmed is None and are_level(previous.score, row.score):
            found.append(found[-1])
        else:
            found.append(place)
        previous = row
    return found


def _why_unmet(trial: TrialRecord, conditions: list[Condition]) -> str:
    metrics = trial.metrics
    names = dict.fromkeys(name for condition in conditions for name in condition.metrics)
    if unknown := [name for name in names if metrics.get(name) is None]:
        return f"has no {listed(unknown)}"
    return f"breaks {listed(list(map(str, conditions)))}"


def _peak_bytes(trial: TrialRecord) -> int | None:
    peaks = [attempt.usage.peak_bytes for attempt in trial.attempts if attempt.usage and attempt.usage.peak_bytes]
    return max(peaks) if peaks else None


class TrialTable:
    """Makes the rows and the details of a run's trials, each only when it is asked for.

    Args:
        state: The run's record, which must not change while this is in use.

    Attributes:
        metric: The name of the score.
        further_metrics: The names in each row's `metrics`.
        front: The numbers of the trials on the Pareto front, if there are further objectives.
        is_confirmed: Whether a confirmation decides the winner, so that some rows have `confirmed`.

    Example:
        >>> [(row.number, row.score) for row in TrialTable(run.state).ranked()]
        [(1, 0.98), (0, 0.91)]
    """

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.metric = state.objective.metric
        self.further_metrics = [name for name in state.tradeoffs.metrics if name != self.metric]
        self._values = TrialValues(state)
        self.front = {trial.number for trial in state.front()} if state.tradeoffs.also else set()
        self._last_round = state.last_complete_round()
        self._means: dict[int, float | None] = {}
        if confirmation := state.confirmation:
            self._means = {finalist.trial.number: finalist.mean for finalist in confirmation.finalists}
        self.is_confirmed = bool(self._means)

    @property
    def keys(self) -> list[str]:
        """Every key that any row has among its `values`."""
        return self._values.keys

    def ranked(self) -> list[TrialRow]:
        """Returns the row of every trial, with the best first."""
        return [self.row(trial) for trial in self.state.ranked()]

    def leaders_and_running(self, top: int) -> list[TrialRow]:
        """Returns the rows of the best trials, followed by as many again of those that are running."""
        ranked = self.state.ranked()
        running = [trial for trial in ranked[top:] if trial.state is TrialState.RUNNING]
        return [self.row(trial) for trial in ranked[:top] + running[:top]]

    def winner(self) -> TrialRow | None:
        """Returns the winner's row, if there is a winner."""
        winner = self.state.winner()
        return self.row(winner) if winner else None

    def row(self, trial: TrialRecord) -> TrialRow:
        """Returns the row of a trial or a retraining."""
        unmet = self.state.unmet(trial)
        return TrialRow(
            number=trial.number,
            name=trial.name,
            label=trial.label,
            parent=trial.origin.parent,
            state=trial.state,
            reason=trial.reason,
            score=trial.score,
            spread=trial.spread,
            confirmed=self._means.get(trial.number),
            metrics={name: trial.metrics.get(name) for name in self.further_metrics},
            params=trial.params,
            values=self._values.shown(trial),
            progress=None if trial.is_open_ended else trial.progress,
            trained=trained_text(trial),
            evaluations=trial.report_count,
            seconds=trial.spent("seconds"),
            peak_bytes=_peak_bytes(trial),
            is_on_front=trial.number in self.front,
            unmet=[str(condition) for condition in unmet],
            note=self._note(trial, unmet),
        )

    def details(self, trial: TrialRecord) -> TrialDetails:
        """Returns all that is shown of a trial or a retraining."""
        final = trial.repeats[self.state.best_repeat(trial)].final
        restarts = [restart for restart in trial.restarts if not restart.event.is_rescored]
        return TrialDetails(
            row=self.row(trial),
            created_at=trial.origin.time,
            config=self.state.config(trial),
            loop=trial.origin.loop,
            scores=trial.scores,
            repeats=[RepeatScores(repeat.seed, repeat.score, repeat.scores) for repeat in trial.repeats],
            restarts=[Restart(restart.event.reason, restart.event.seed, restart.scores) for restart in restarts],
            final=final.metrics if final else None,
            fresh_seeds=self._fresh_seed_scores(trial),
            trainable_parameters=trial.parameters,
            device=trial.device,
            passed_over=trial.passed_over,
            traceback=trial.traceback,
        )

    def _note(self, trial: TrialRecord, unmet: list[Condition]) -> str:
        if unmet and trial.score is not None:
            return one_line(_why_unmet(trial, unmet))
        if trial.passed_over:
            return "has no model"
        if trial.number in self.front:
            return "on the front"
        return "" if trial.origin.parent is None else f"from trial {trial.origin.parent}"

    def _fresh_seed_scores(self, trial: TrialRecord) -> FreshSeedScores | None:
        confirmation = self._last_round
        if confirmation is None or not (finalist := confirmation.finalist(trial)):
            return None
        tied_with = None
        if finalist is confirmation.winner:
            tied_with = [rival.trial.number for rival in confirmation.tied()]
        estimate = finalist.estimate
        return FreshSeedScores(
            mean=finalist.mean,
            interval=estimate.interval if estimate else None,
            scores=finalist.scores,
            seeds=confirmation.seeds,
            gain=confirmation.gain_over_baseline(finalist),
            tied_with=tied_with,
        )
