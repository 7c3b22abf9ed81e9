"""Translates between W&B's records and a trial's run."""

from __future__ import annotations

import json
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from wandb.proto.wandb_internal_pb2 import HistoryRecord, Record  # type: ignore[attr-defined]

from tuner.core.states import TrialState
from tuner.views.trackers.trial_runs import Point, ScriptRun, TrialRun
from tuner.views.trackers.wandb.log_file import pack, unpack

# W&B's own `_step` must rise through a whole run, whose repeats, retries and final evaluation go back. So that counts
# the rows, and every chart is drawn against this key.
STEP = "step"
BEST_TAG = "best"


def _values(items: Iterable[Any]) -> dict[str, Any]:
    """Returns the items of a history row, a config or a summary as nested values."""
    values: dict[str, Any] = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        node = values
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[key] = json.loads(item.value_json or "null")
    return values


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a row's values under dotted names. An image, a table or a histogram is one value."""
    for key, value in values.items():
        if isinstance(value, dict) and "_type" not in value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _without_own_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith("_")}


def _items(values: Mapping[str, Any]) -> list[Any]:
    return [{"key": str(key), "value_json": json.dumps(value, default=str)} for key, value in values.items()]


def script_run(file: bytes, files_folder: str, sizes: Mapping[str, int]) -> ScriptRun:
    """Returns what a script's offline run holds.

    Args:
        file: Its `.wandb` file.
        files_folder: The path in the run of the folder beside that.
        sizes: The trial's files.
    """
    run = ScriptRun()
    step_metrics: dict[str, str] = {}  # by the name or the glob of `define_metric`
    latest: dict[str, Any] = {}
    for record in map(Record.FromString, unpack(file)):
        match record.WhichOneof("record_type"):
            case "run":
                run.config |= _without_own_keys(_values(record.run.config.update))
                run.tags = list(record.run.tags)
            case "config":
                run.config |= _without_own_keys(_values(record.config.update))
            case "summary":
                own = (item for item in record.summary.update if not item.latest_from_history)
                run.facts |= _without_own_keys(_values(own))
            case "metric" if record.metric.step_metric:
                step_metrics[record.metric.name or record.metric.glob_name] = record.metric.step_metric
            case "history":
                row = dict(_leaves(_values(record.history.item)))
                latest |= row
                for name, value in _without_own_keys(row).items():
                    globs = [glob for glob in step_metrics if name == glob or fnmatchcase(name, glob)]
                    step = latest.get(step_metrics[max(globs, key=len)]) if globs else row.get(STEP)
                    if not isinstance(step, int | float):
                        step = record.history.step.num
                    run.series[name].append(Point(step, latest.get("_timestamp", 0), value))
    for path in sizes:
        if path.startswith(f"{files_folder}/media/"):
            run.files[posixpath.relpath(path, files_folder)] = path
    return run


def _history(trial: TrialRun, earlier: bytes) -> list[HistoryRecord]:
    """Returns the rows that the earlier file has, followed by rows for the points that it lacks.

    The server knows a row by its position, so a file that is sent again doubles nothing as long as its rows stay.
    """
    history = [record.history for record in map(Record.FromString, unpack(earlier)) if record.HasField("history")]
    held = Counter(item.key for row in history for item in row.item)
    new = [(point, name) for name, points in trial.series.items() if name != STEP for point in points[held[name] :]]
    rows: list[dict[str, Any]] = []
    for point, name in sorted(new, key=lambda pair: (pair[0].time, pair[0].step)):
        if not rows or name in rows[-1] or (rows[-1]["_timestamp"], rows[-1][STEP]) != (point.time, point.step):
            position = {"_step": len(history) + len(rows), STEP: point.step}
            rows.append(position | {"_timestamp": point.time, "_runtime": point.time - trial.started})
        rows[-1][name] = point.value
    return history + [HistoryRecord(item=_items(row), step={"num": row["_step"]}) for row in rows]


def run_file(trial: TrialRun, earlier: bytes, identity: Mapping[str, Any]) -> bytes:
    """Returns a trial's `.wandb` file.

    Args:
        trial: The trial.
        earlier: The file that this one replaces, which may be empty.
        identity: The fields of W&B's `RunRecord` that say which run it is.
    """
    history = _history(trial, earlier)
    last_values = {item.key: item.value_json for row in history for item in row.item}
    summary = trial.facts | {key: json.loads(value) for key, value in last_values.items()}
    tags = {f"trial-{trial.number}", *trial.tags}  # W&B sends no empty list, which would leave a former winner its tag
    if trial.is_best:
        tags.add(BEST_TAG)
    start = {
        **identity,
        "display_name": trial.name,
        "tags": sorted(tags),
        "config": {"update": _items(trial.config)},
        "start_time": {"seconds": int(trial.started)},
    }
    ending = {
        "exit_code": int(trial.state.has_crashed),
        "not_complete": trial.state is TrialState.RUNNING,
        "runtime": int(trial.ended - trial.started),
    }
    parts: list[dict[str, Any]] = [
        {"run": start},
        {"metric": {"name": STEP, "options": {"hidden": True, "defined": True}}},
        *(
            {"metric": {"name": name, "step_metric": STEP, "options": {"defined": True}}}
            for name in _without_own_keys(last_values)
            if name != STEP
        ),
        *({"history": row} for row in history),
        {"summary": {"update": _items(summary)}},
        {"files": {"files": [{"path": name} for name in sorted(trial.files)]}},
        {"exit": ending},
    ]
    return pack(Record(num=number, **part).SerializeToString() for number, part in enumerate(parts, 1))
