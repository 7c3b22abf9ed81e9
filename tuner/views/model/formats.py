"""The view model as the JSON and the CSV that commands print. Programs rely on these keys and columns."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict
from typing import Any, TextIO

from tuner.errors import InputError
from tuner.record.events import Checked
from tuner.record.state import RunState
from tuner.record.text import printable
from tuner.record.trials import TrialRecord
from tuner.record.values import as_json
from tuner.views.model.cards import CardRow
from tuner.views.model.run import RunSummary, RunView
from tuner.views.model.trials import FreshSeedScores, TrialTable

Json = dict[str, Any]


def status_json(view: RunView) -> Json:
    """Returns what `tuner status --json` prints."""
    summary = view.summary
    return {
        "name": summary.name,
        "state": str(summary.state),
        "reason": summary.reason,
        "seconds_left": summary.seconds_left,
        "objective": _objective_json(summary),
        "damage": summary.damage,
        "warnings": summary.warnings,
        "checks": [_check_json(check) for check in summary.checks],
        "gpu_hours": summary.gpu_hours,
        "cards": [_card_json(card) for card in summary.cards],
        **_trial_lists(view.trials),
    }


def best_json(view: RunView, number: int | None) -> Json:
    """Returns what `tuner best --json` prints, of the winner or of the trial with this number."""
    run = view.run
    trial = run.winner() if number is None else run.trial(number)
    scored = run.state.result(trial).evaluation
    checkpoint = None
    if scored and scored.weights:
        checkpoint = run.store.address(run.weights(trial).path)
    fields = _model_json(view.trials, trial)
    fields |= {"loop": as_json(trial.origin.loop), "checkpoint": checkpoint, "warnings": run.warnings}
    if run.state.drivers and run.state.drivers[-1].command:
        from tuner.views.model.commands import repeat_command  # here, since a task's run needs none of its imports

        if command := repeat_command(run, run.state.model_of(trial)):
            fields["command"] = command
    return fields


def front_json(view: RunView) -> list[Json]:
    """Returns the trials that `tuner best --front --json` prints, with the best score first."""
    run = view.run
    if not run.state.tradeoffs.also:
        raise InputError(
            f"{run.store}: this run has one objective, so it has no front. Add another, "
            "like `objective: {also: [{metric: size, mode: min}]}`, and run it again."
        )
    trials = []
    for trial in run.state.front():
        weights = run.state.best_weights(trial)
        checkpoint = run.store.address(weights.path) if weights else None
        trials.append({**_trial_json(view.trials, trial), "checkpoint": checkpoint})
    return trials


def simulation_json(state: RunState) -> Json:
    """Returns what `tuner.simulate` gives for a search that has ended."""
    assert state.ending
    table = TrialTable(state)
    winner = state.winner()
    return {
        "state": str(state.ending.state),
        "reason": state.ending.reason,
        "best": _model_json(table, winner) if winner else None,
        **_trial_lists(table),
    }


def _trial_lists(table: TrialTable) -> Json:
    """Returns the trials, and the front and the retrainings if the run has any."""
    state = table.state
    fields: Json = {"trials": [_trial_json(table, trial) for trial in state.trials.values()]}
    if state.tradeoffs.also:
        fields["front"] = [trial.number for trial in state.front()]
    if state.retrainings:
        fields["retrainings"] = [
            {**_trial_json(table, trial), "confirms": trial.origin.confirms, "seed": trial.origin.seeds[0]}
            for trial in state.retrainings.values()
        ]
    return fields


def _trial_json(table: TrialTable, trial: TrialRecord) -> Json:
    details = table.details(trial)
    row = details.row
    fields = {
        "number": row.number,
        "name": row.name,
        "state": str(row.state),
        "reason": row.reason,
        "params": as_json(row.params),
        "config": as_json(details.config),
        "score": row.score,
        "scores": details.scores,
        "final": details.final,
    }
    optional = {
        "device": details.device,
        "peak_bytes": row.peak_bytes,
        "passed_over": details.passed_over,
        "traceback": details.traceback,
        "restarts": [asdict(restart) for restart in details.restarts],
        "confirmed": details.fresh_seeds and _fresh_seeds_json(details.fresh_seeds),
    }
    fields |= {key: value for key, value in optional.items() if value}
    if row.parent is not None:
        fields["parent"] = row.parent
    if len(details.repeats) > 1:
        fields |= {"spread": row.spread, "repeats": [asdict(repeat) for repeat in details.repeats]}
    if table.state.tradeoffs:
        fields["metrics"] = {**row.metrics, table.metric: row.score}
    if table.state.tradeoffs.conditions:
        fields["unmet"] = row.unmet
    return fields


def _model_json(table: TrialTable, trial: TrialRecord) -> Json:
    """Returns a trial with the results of the training whose weights stand for it, which may be a retraining."""
    from tuner.views.model.population import has_population, schedule_of, schedule_unit

    fields = _trial_json(table, trial)
    model = table.state.model_of(trial)
    if model is not trial:
        fields |= _trial_json(table, model)
        fields |= {"number": trial.number, "name": trial.name, "weights_from": model.number}
    if has_population(table.state):
        stages = schedule_of(table.state, trial)
        fields["schedule"] = [{"at": stage.at, "params": as_json(stage.params)} for stage in stages]
        fields["schedule_unit"] = schedule_unit(table.state)
        fields["lineage"] = [stage.trial for stage in stages]
    return fields


def _fresh_seeds_json(scores: FreshSeedScores) -> Json:
    fields = asdict(scores) | {"gain": scores.gain and scores.gain._asdict()}
    if scores.tied_with is None:
        del fields["tied_with"]
    return dict(as_json(fields))


def _objective_json(summary: RunSummary) -> Json:
    fields = asdict(summary.objective)
    if series := summary.series:
        fields["series"] = {"name": series.name, "source": series.source, "sample": series.sample}
    if summary.further_objectives:
        fields["also"] = [{"metric": other.metric, "mode": other.mode} for other in summary.further_objectives]
    if summary.conditions:
        fields["subject_to"] = summary.conditions
    return fields


def _card_json(card: CardRow) -> Json:
    return {key: getattr(card, key) for key in ("node", "index", "utilisation", "peak_bytes", "joules", "most_trials")}


def _check_json(check: Checked) -> Json:
    return {
        "kind": str(check.kind),
        "trial": check.trial,
        "outcome": str(check.outcome),
        "message": check.message,
        "attributes": check.attributes,
    }


def _column_names(names: Iterable[str], taken: Collection[str], prefix: str) -> dict[str, str]:
    """Returns the column of each name, which is the name itself unless that is taken."""
    return {name: f"{prefix}.{name}" if name in taken else name for name in names}


def flat_table(table: TrialTable) -> tuple[list[str], list[dict[str, Any]]]:
    """Returns the columns of `tuner status --csv`, and each trial's cells by column, with the best trial first."""
    fixed = ["number", "name", "state", "reason", "score", "spread", "evaluations", "seconds"]
    if table.is_confirmed:
        fixed.append("confirmed")
    if table.state.tradeoffs.also:
        fixed.append("on_front")
    if table.state.tradeoffs.conditions:
        fixed.append("meets_conditions")
    if table.state.cards:
        fixed.append("peak_bytes")
    keys = _column_names(table.keys, fixed, "params")
    metrics = _column_names(table.further_metrics, [*fixed, *keys], "metrics")

    records = []
    for row in table.ranked():
        cells = {
            "number": row.number,
            "name": row.name,
            "state": str(row.state),
            "reason": row.reason,
            "score": row.score,
            "spread": None if row.state.has_crashed else row.spread,
            "evaluations": row.evaluations,
            "seconds": round(row.seconds, 3),
            "peak_bytes": row.peak_bytes,
            "confirmed": row.confirmed,
            "on_front": row.is_on_front,
            "meets_conditions": not row.unmet,
        }
        record = {column: cells[column] for column in fixed}
        record |= {metrics[name]: value for name, value in row.metrics.items()}
        record |= {keys[key]: value for key, value in row.values.items()}
        records.append(record)
    return [*fixed, *metrics.values(), *keys.values()], records


def _csv_cell(value: Any) -> Any:
    """Returns a value for a CSV. A spreadsheet runs text that starts like a formula, unless an apostrophe is first."""
    value = as_json(value)
    if isinstance(value, dict | list):
        value = json.dumps(value)
    if not isinstance(value, str):
        return value
    text = printable(value)  # the CSV may go straight to a terminal
    if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")):
        return f"'{text}"
    return text


def write_csv(table: TrialTable, stream: TextIO, is_wanted: Callable[[int], bool] = lambda number: True) -> None:
    """Writes what `tuner status --csv` prints, of the trials whose numbers are wanted."""
    columns, records = flat_table(table)
    writer = csv.writer(stream)
    writer.writerow(map(_csv_cell, columns))
    for record in records:
        if is_wanted(record["number"]):
            writer.writerow(_csv_cell(record.get(column)) for column in columns)
