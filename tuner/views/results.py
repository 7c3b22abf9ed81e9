"""A run as a program or a notebook looks at it."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any

from tuner.core.progress import UNITS
from tuner.record.run import Run
from tuner.views.model.formats import best_json, flat_table, front_json, status_json
from tuner.views.model.run import RunView

if TYPE_CHECKING:
    import optuna
    import pandas

logger = logging.getLogger(__name__)

_CURVE_COLUMNS = ("trial", "repeat", "evaluation", *UNITS, "score")


class RunResults(Run):
    """A run, with its trials and curves as tables. `tuner.run` and `tuner.open_run` return one.

    It is also a path, so it can be handed to `load_best`. Call `refresh` to read what a running search has added.

    Example:
        >>> run = tuner.open_run("runs/digits")
        >>> run.trials().groupby("optimizer")["score"].max()
    """

    def status(self) -> dict[str, Any]:
        """Returns what `tuner status --json` prints."""
        return status_json(RunView(self))

    def best(self, trial: int | None = None) -> dict[str, Any]:
        """Returns what `tuner best --json` prints, of the winner or of the trial with this number."""
        return best_json(RunView(self), trial)

    def front(self) -> list[dict[str, Any]]:
        """Returns the Pareto front, best score first. A trial's `checkpoint` is None if its weights were not kept."""
        return front_json(RunView(self))

    def trials(self) -> pandas.DataFrame:
        """Returns a row for each trial, with the best first. The columns are those of `tuner status --csv`."""
        import pandas

        columns, rows = flat_table(RunView(self).trials)
        return pandas.DataFrame(rows, columns=columns).astype({"score": float, "spread": float})

    def curves(self) -> pandas.DataFrame:
        """Returns a row for each evaluation, with the trial's number, its counters, the score and every metric.

        Example:
            >>> run.curves().pivot_table(index="epochs", columns="trial", values="score").plot()
        """
        import pandas

        rows = []
        for trial in self.state.trials.values():
            for index, repeat in enumerate(trial.repeats):
                for count, evaluation in enumerate(repeat.evaluations, 1):
                    row: dict[str, Any] = {"trial": trial.number, "repeat": index, "evaluation": count}
                    row |= {unit: evaluation.at[unit] for unit in UNITS}
                    row["score"] = evaluation.score
                    for name, value in (evaluation.metrics or {}).items():
                        row[self._metric_column(name)] = value
                    rows.append(row)
        columns = dict.fromkeys([*_CURVE_COLUMNS, *(column for row in rows for column in row)])
        return pandas.DataFrame(rows, columns=list(columns)).astype({"score": float})

    def importance(self) -> dict[str, float]:
        """Returns each parameter's share of the effect on the score, with the largest first.

        Where the trials cannot tell, it logs a warning that says why, and returns an empty dict.

        Example:
            >>> run.importance()
            {'lr': 0.81, 'dropout': 0.19}
        """
        importance = RunView(self).analysis.importance
        if importance.why_unknown:
            logger.warning(importance.why_unknown)
        return importance.shares

    def study(self) -> optuna.Study:
        """Returns the run as an in-memory Optuna study, for Optuna's plots and tools. Changing it leaves the run as is.

        Example:
            >>> optuna.visualization.plot_contour(run.study())
        """
        from tuner.views.study import study_of

        return study_of(self)

    def _metric_column(self, name: str) -> str:
        is_the_score = name == self.state.objective.metric == "score"
        if name in _CURVE_COLUMNS and not is_the_score:
            return f"metrics.{name}"
        return name


def open_run(path: str | os.PathLike[str]) -> RunResults:
    """Opens a run to read it, whether it has finished or is still going.

    Args:
        path: The run's folder or URI.

    Raises:
        InputError: If there is no run there.

    Example:
        >>> run = tuner.open_run("runs/digits")
        >>> run.best()["params"]
        {'lr': 0.003}
    """
    return RunResults(path)
