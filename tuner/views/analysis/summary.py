"""A run's analysis, each part of which is worked out once, when it is first asked for.

Each part is imported only then too, since most advice needs no NumPy.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from tuner.record.state import RunState
from tuner.views.analysis.parameters import Parameter, parameters_of

if TYPE_CHECKING:
    from tuner.views.analysis.final_scores import FinalScore
    from tuner.views.analysis.importance import Importance


class Analysis:
    """What a run's trials say about its parameters.

    Args:
        state: The run's record, which must not change while this is in use.

    Example:
        >>> Analysis(run.state).importance.shares
        {'lr': 0.81, 'dropout': 0.19}
    """

    def __init__(self, state: RunState) -> None:
        self.state = state

    @cached_property
    def parameters(self) -> list[Parameter]:
        return parameters_of(self.state)

    @cached_property
    def final_scores(self) -> dict[int, FinalScore]:
        from tuner.views.analysis.final_scores import final_scores

        return final_scores(self.state)

    @cached_property
    def importance(self) -> Importance:
        from tuner.views.analysis.importance import Importance, importance_of

        if any(trial.origin.parent is not None for trial in self.state.trials.values()):
            why = "a fork owes its score to its ancestors' values too"
            return Importance(why_unknown=f"These trials cannot tell which parameters matter: {why}.")
        return importance_of(self.parameters, self.final_scores)
