"""A run as every view shows it: its summary, its trials and its advice.

All three are dataclasses of plain values, so `as_json(asdict(...))` turns any of them into JSON.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tuner.core.objective import Objective
from tuner.core.series import Series
from tuner.core.states import Cause, SearchState, TrialState
from tuner.record.events import Checked
from tuner.record.run import Run
from tuner.record.trials import TrialRecord
from tuner.views.model.cards import CardRow, card_rows
from tuner.views.model.time_left import Forecast, forecast_now
from tuner.views.model.trials import TrialRow, TrialTable

if TYPE_CHECKING:
    from tuner.views.analysis.advice import Advice
    from tuner.views.analysis.summary import Analysis
    from tuner.views.model.population import Population


@dataclass(frozen=True)
class Failure:
    """Trials that crashed in one way, as the first of them did."""

    trials: list[int]
    state: TrialState
    reason: str | None
    traceback: str | None


@dataclass(frozen=True)
class RunSummary:
    """What there is to say about a run as a whole."""

    name: str
    state: SearchState
    reason: str | None  # why it ended
    seconds: float  # of searching
    seconds_left: float | None  # an estimate, for a running search
    counts: dict[TrialState, int]  # of trials
    gpu_hours: float  # in which cards were held; a shared one counts once
    cards: list[CardRow]
    objective: Objective
    series: Series | None  # that gives a command's scores
    further_objectives: list[Objective]
    conditions: list[str]
    checks: list[Checked]  # of the safety net
    warnings: list[str]  # of the checks that failed
    damage: list[str]  # what could not be read

    @property
    def state_text(self) -> str:
        """The state, with the reason for it if that says more."""
        if self.reason is None or self.reason == self.state:
            return str(self.state)
        if self.state is SearchState.COMPLETED and Cause.STEERED in self.reason:
            return self.reason.removeprefix("was ")
        return f"{self.state}: {self.reason}"


def _failure(trials: list[TrialRecord]) -> Failure:
    first = trials[0]
    return Failure([trial.number for trial in trials], first.state, first.reason, first.traceback)


class RunView:
    """A run at one moment. Each part is imported and worked out once, when it is first asked for.

    Args:
        run: The run. After its `refresh`, make a new view.

    Example:
        >>> view = RunView(run)
        >>> view.winner.score, len(view.trials.ranked()), view.advice
        (0.98, 20, [])
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.trials = TrialTable(run.state)

    @cached_property
    def analysis(self) -> Analysis:
        from tuner.views.analysis.summary import Analysis

        return Analysis(self.run.state)

    @cached_property
    def forecast(self) -> Forecast:
        """How far the search has come, and how long it will still take."""
        return forecast_now(self.run)

    @cached_property
    def summary(self) -> RunSummary:
        run = self.run
        state = run.state
        return RunSummary(
            name=run.name,
            state=run.phase,
            reason=state.ending.reason if state.ending else None,
            seconds=state.seconds,
            seconds_left=self.forecast.seconds_left,
            counts=dict(state.counts),
            gpu_hours=state.gpu_hours,
            cards=card_rows(state),
            objective=state.objective,
            series=state.series,
            further_objectives=list(state.tradeoffs.also),
            conditions=[str(condition) for condition in state.tradeoffs.conditions],
            checks=[check.event for check in state.checks],
            warnings=run.warnings,
            damage=run.damage,
        )

    @cached_property
    def winner(self) -> TrialRow | None:
        return self.trials.winner()

    @cached_property
    def outcome(self) -> list[str]:
        """Sentences on ties, the baseline, a confirmation, conditions and the Pareto front."""
        from tuner.views.model.outcome import outcome_sentences

        return outcome_sentences(self.run.state)

    @cached_property
    def failures(self) -> list[Failure]:
        """The ways in which trials have crashed, the commonest first."""
        from tuner.planning.faults import by_cause

        return [_failure(group) for group in by_cause(self.run.state.trials.values())]

    @cached_property
    def population(self) -> Population | None:
        """The family tree and the winner's schedule, under `method: pbt`."""
        from tuner.views.model.population import population_of

        return population_of(self.run.state)

    @cached_property
    def advice(self) -> list[Advice]:
        """What to try next."""
        from tuner.views.analysis.advice import advice

        return advice(self.analysis)
