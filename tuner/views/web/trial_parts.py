"""The data of a trial's page."""

from __future__ import annotations

import base64
import mimetypes
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from tuner.core.files import MediaFile
from tuner.record.events import Logged
from tuner.record.run import Run
from tuner.record.text import MAX_LISTED
from tuner.record.trials import TrialRecord
from tuner.record.values import as_json, flattened
from tuner.spec.files.writer import as_flow_yaml, as_yaml
from tuner.storage.store import LocalStore, Store
from tuner.views.model.commands import model_commands
from tuner.views.model.comparison import differences
from tuner.views.model.run import RunView
from tuner.views.web.curves import metric_curves, score_curves, unit_of_length
from tuner.views.web.feed import Parts

MAX_FIGURE_BYTES = 3_000_000
MAX_TEXT_FIGURE = 5000


def is_inside(store: Store, path: str) -> bool:
    """Returns whether a path stays in the run. A ledger can name any path, and a trial can leave links."""
    if isinstance(store, LocalStore):
        return (store.root / path).resolve().is_relative_to(store.root.resolve())
    return ".." not in PurePosixPath(path).parts


def _figure(store: Store, name: str, file: MediaFile) -> dict[str, str] | None:
    if file.kind not in ("image", "audio", "text") or not is_inside(store, file.path):
        return None
    if not 0 < (store.size(file.path) or 0) <= MAX_FIGURE_BYTES:
        return None
    content = store.read(file.path)
    if file.kind == "text":
        source = content.decode(errors="replace")[:MAX_TEXT_FIGURE]
    else:
        source = f"data:{mimetypes.guess_type(file.path)[0]};base64,{base64.b64encode(content).decode()}"
    return {"name": name, "kind": file.kind, "source": source}


def figure_parts(run: Run, trial: TrialRecord, logged: Sequence[Sequence[Logged]] = ()) -> Parts:
    """Returns the images, sounds and texts that go with a trial's score, each as a data URI or the text itself."""
    index = run.state.best_repeat(trial)
    repeat = trial.repeats[index]
    files: dict[str, MediaFile] = {}
    for event in filter(None, [*(logged[index] if logged else ()), *repeat.evaluations, repeat.scored, repeat.final]):
        files |= event.files
    figures = [figure for name, file in files.items() if (figure := _figure(run.store, name, file))]
    return {f"figure/{figure['name']}": figure for figure in figures[:MAX_LISTED]}


def written_values(values: Sequence[Any], is_present: Sequence[bool]) -> list[str | None]:
    """Returns the values of one key as they would be written, with None where the key is absent."""
    return [as_flow_yaml(value) if is_there else None for value, is_there in zip(values, is_present, strict=True)]


def _commands(run: Run, trial: TrialRecord) -> dict[str, str | None]:
    location = shlex.quote(run.short_location)
    commands: dict[str, str | None] = {"repeat": f"tuner train {location} --trial {trial.number}"}
    if model := model_commands(run, trial):
        if trial is run.state.winner():
            commands["export"] = model.export
            commands["load"] = f"{'folder' if run.has_own_loop else 'task'} = {model.load}"
        else:
            commands["export"] = f"tuner best {location} --trial {trial.number} --export trial-{trial.number}"
    return commands


def details_part(view: RunView, trial: TrialRecord) -> dict[str, Any]:
    """Returns what there is to say of a trial beyond its row."""
    run = view.run
    details = view.trials.details(trial)
    changes = differences([flattened(run.state.base), flattened(details.config)])
    loop = {} if run.has_own_loop else details.loop
    part = {
        "config": as_yaml(details.config),
        "curves": score_curves(trial, unit_of_length(run.state)),
        "changes": [(change.key, *written_values(change.values, change.is_present)) for change in changes],
        "params": [(key, as_flow_yaml(value)) for key, value in trial.params.items()],
        "loop": [(key, as_flow_yaml(value)) for key, value in loop.items() if value not in (None, False)],
        "final": list((view.trials.details(run.state.model_of(trial)).final or {}).items()),
        "repeats": [repeat.score for repeat in details.repeats],
        "restarts": [restart.reason for restart in details.restarts],
        "parent": details.row.parent,
        "trainable_parameters": details.trainable_parameters,
        "device": details.device,
        "passed_over": details.passed_over,
        "traceback": details.traceback,
        "commands": _commands(run, trial) if run.state.drivers else {},
    }
    return dict(as_json(part))


def trial_parts(view: RunView, trial: TrialRecord, logged: Sequence[Sequence[Logged]] = ()) -> Parts:
    """Returns a trial's details and a part for each metric.

    Args:
        view: The run.
        trial: One of its trials or retrainings.
        logged: The training metrics of each repeat.
    """
    unit = unit_of_length(view.run.state)
    parts: Parts = {"details": details_part(view, trial)}
    evaluated = [repeat.evaluations for repeat in trial.repeats]
    for prefix, curves in (("", metric_curves(evaluated, unit)), ("train/", metric_curves(logged, unit))):
        for name, own in curves.items():
            parts[f"metric/{prefix}{name}"] = {"name": prefix + name, "curves": own}
    return parts
