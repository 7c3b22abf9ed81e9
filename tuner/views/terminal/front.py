"""What `tuner best` prints for `--front` and `--trial`."""

from __future__ import annotations

import shlex

from tuner.record.run import Run
from tuner.record.text import one_line, params_text, score_text


def front_lines(run: Run) -> list[str]:
    """Returns the Pareto front as a table, with the best score first."""
    state = run.state
    front = run.front()
    metrics = [state.objective.metric, *(each.metric for each in state.tradeoffs.also)]
    if not front:
        return [f"The front is empty: no trial meets the conditions and has all of {one_line(', '.join(metrics))}."]
    rows = [["trial", *(one_line(metric, 30) for metric in metrics), "weights", "values"]]
    for trial in front:
        values = [score_text(trial["metrics"][metric]) for metric in metrics]
        weights = "kept" if trial["checkpoint"] else "-"
        rows.append([str(trial["number"]), *values, weights, params_text(trial["params"])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [*table, f"Export one: tuner best {shlex.quote(run.short_location)} --trial N --export DIR"]


def trial_lines(run: Run, number: int) -> list[str]:
    """Returns a trial's score, its further metrics and values, and the conditions that it breaks."""
    state = run.state
    trial = run.trial(number)
    model = state.model_of(trial)
    results = {
        state.objective.metric: model.score,
        **{name: model.metrics.get(name) for name in state.tradeoffs.metrics},
    }
    shown = ", ".join(f"{one_line(name)} {score_text(value)}" for name, value in results.items())
    lines = [f"{one_line(trial.label)}: {shown}"]
    if trial.params:
        lines.append(f"  {params_text(trial.params)}")
    lines += [f"It does not meet {one_line(condition)}." for condition in state.unmet(model)]
    return lines
