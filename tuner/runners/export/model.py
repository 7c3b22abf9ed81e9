"""`tuner best --export`: a trial's model, its config, and the score that this model earned."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tuner.errors import InputError
from tuner.record.results import Result
from tuner.record.run import Run
from tuner.record.text import one_line, score_text
from tuner.record.values import as_json
from tuner.runners.export.folder import ExportFolder
from tuner.runners.reports.checkpoints import unpack_model
from tuner.spec.commands.passing import config_as_passed
from tuner.spec.files.writer import as_yaml
from tuner.storage.store import is_disk_full


def export_best(run: Run, folder: Path, trial: int | None = None) -> list[Path]:
    """Exports a trial, by default the winner, and returns the paths of its model's files and of its config."""
    result = _result(run, trial)
    try:
        with ExportFolder(folder).replacing(_statement(run, result)) as new:
            if run.has_own_loop:
                unpack_model(run, result.training, result.repeat, new)
            else:
                from tuner.runners.task.exporting import write_model  # it needs torch

                write_model(run, result, new)
            _write_config(run, result, new)
            names = sorted(entry.name for entry in new.iterdir())
    except OSError as error:
        fix = "Free some space, or choose another folder" if is_disk_full(error) else "Choose another folder"
        raise InputError(f"{folder}: cannot export here: {error.strerror or error}. {fix}.") from None
    return [folder / name for name in names]


def score_line(run: Run, trial: int | None = None) -> str:
    """Returns a sentence with the score of the model that `export_best` writes."""
    result = _result(run, trial)
    statement = _statement(run, result)
    origin = one_line(result.training.label)
    if len(result.training.repeats) > 1:
        origin += f", repeat {result.repeat}"
    metric = one_line(statement["metric"])
    if result.weights is None and not result.training.repeats[result.repeat].has_loose_model:
        return f"These are the files that {origin} left, with no model. It scored {metric} {score_text(result.score)}."
    if "last_score" in statement:
        return (
            f"These are the files that {origin} left. The run did not record whether they "
            f"earned its best {metric}, {score_text(result.score)}, or its last, {score_text(statement['last_score'])}."
        )
    return f"This model is from {origin}, and scored {metric} {score_text(result.score)}."


def _result(run: Run, trial: int | None) -> Result:
    return run.state.result(run.winner() if trial is None else run.trial(trial))


def _statement(run: Run, result: Result) -> dict[str, Any]:
    """Returns what the export says of its model."""
    statement = {
        "run": run.name,
        "trial": result.training.number,
        "repeat": result.repeat,
        "metric": run.state.objective.metric,
        "score": result.score,
        "metrics": result.evaluation and result.evaluation.metrics,
        "params": as_json(result.training.params),
    }
    repeat = result.training.repeats[result.repeat]
    # Which score earned the files that the command left at its end is unknown.
    if result.weights is None and repeat.has_loose_model and repeat.scores and repeat.scores[-1] != result.score:
        statement |= {"score": None, "metrics": None, "best_score": result.score, "last_score": repeat.scores[-1]}
    return statement


def _write_config(run: Run, result: Result, folder: Path) -> None:
    """Writes the config under a name that none of the model's files has."""
    name = "config.yaml"
    while os.path.lexists(folder / name):
        name = f"tuner-{name}"
    trial = result.training
    values = run.state.config(trial)
    if (driver := run.state.last_trainer(trial)).command:
        values = config_as_passed(driver, trial.params, run.state.config(trial, driver))
    (folder / name).write_text(as_yaml(values), "utf-8")
