"""Translates between W&B's records and a trial's run."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from operator import itemgetter
from typing import Any, TypeVar

from wandb.proto.wandb_internal_pb2 import HistoryRecord, Record  # type: ignore[attr-defined]

from tuner.core.states import TrialState
from tuner.core.wandb_file import pack, unpack
from tuner.runners.command.startup.tuner_hooks.wandb_calls import LENGTH
from tuner.views.trackers.series import Point, Series
from tuner.views.trackers.trial_runs import ScriptRun, TrialRun

# W&B's own `_step` must rise through a whole run, whose repeats, retries and final evaluation go back. So that counts
# the rows, and every chart is drawn against this key.
STEP = "step"
BEST_TAG = "best"
_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": lambda numbers: sum(numbers) / len(numbers),
    "first": itemgetter(0),
    "last": itemgetter(-1),
}

T = TypeVar("T")
Row = tuple[int, dict[str, Any]]  # W&B's step, and the values by their dotted names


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


def _calls(file: bytes) -> Iterator[Record]:
    """Yields the records that a script's hook has written down, up to where a kill has cut them off."""
    end = 0
    while (start := end + LENGTH.size) <= len(file):
        end = start + LENGTH.unpack_from(file, end)[0]
        if end <= len(file):
            yield Record.FromString(file[start:end])


def _rows_of_calls(calls: Iterable[Record], open_since: float) -> Iterator[Row]:
    """Joins the calls of `wandb.log` into rows as W&B does. The last row of a running attempt may still change."""
    step = 0
    row: dict[str, Any] = {}
    for call in (record.request.partial_history for record in calls if record.HasField("request")):
        has_step = call.HasField("step")
        if has_step and call.step.num < step:
            continue
        if has_step and call.step.num > step:
            yield step, row
            step, row = call.step.num, {}
        row |= _leaves(_values(call.item))
        if call.action.flush if call.HasField("action") else not has_step:
            yield step, row
            step, row = step + 1, {}
    if row.get("_timestamp", 0) < open_since:
        yield step, row


def _defined(definitions: Mapping[str, T], name: str) -> T | None:
    """Returns what `define_metric` has set for a metric, by its name or else by the longest glob."""
    if name in definitions:
        return definitions[name]
    globs = [glob for glob in definitions if fnmatchcase(name, glob)]
    return definitions[max(globs, key=len)] if globs else None


def _series(rows: Iterable[Row], step_metrics: Mapping[str, str], is_counted: bool) -> Series:
    series: Series = defaultdict(list)
    latest: dict[str, Any] = {}
    for number, row in rows:
        latest |= row
        for name, value in _without_own_keys(row).items():
            step_metric = _defined(step_metrics, name)
            step = latest.get(step_metric) if step_metric else row.get(STEP)
            time = latest.get("_timestamp", 0)
            point = (
                Point(step, time, value) if isinstance(step, int | float) else Point(number, time, value, is_counted)
            )
            series[name].append(point)
    return series


def script_run(file: bytes, calls_file: bytes | None, open_since: float) -> ScriptRun:
    """Returns what a script's offline run holds, without its files.

    Args:
        file: Its `.wandb` file, which lags behind, and alone has the rows that W&B takes from TensorBoard.
        calls_file: What the hook has written down at once, if it could.
        open_since: The start of the attempt that is running, or infinity.
    """
    run = ScriptRun()
    records, calls = list(map(Record.FromString, unpack(file))), list(_calls(calls_file or b""))
    for record in records:
        if record.HasField("run"):
            run.config |= _without_own_keys(_values(record.run.config.update))
            run.tags = list(record.run.tags)
            run.started = record.run.start_time.ToMicroseconds() / 1e6
        run.config |= _without_own_keys(_values(record.config.update))
    step_metrics: dict[str, str] = {}
    for record in records if calls_file is None else calls:
        run.facts |= _without_own_keys(_values(item for item in record.summary.update if not item.latest_from_history))
        metric = record.metric
        name = metric.name or metric.glob_name
        if metric.step_metric:
            step_metrics[name] = metric.step_metric
        if kinds := [kind for kind in (*_STATISTICS, "none") if getattr(metric.summary, kind, False)]:
            run.statistics[name] = kinds

    logs = [call.request.partial_history for call in calls if call.HasField("request")]
    is_counted = bool(logs) and not any(log.HasField("step") for log in logs)
    history = (record.history for record in records if record.HasField("history"))
    run.series = _series(
        ((row.step.num, dict(_leaves(_values(row.item)))) for row in history), step_metrics, is_counted
    )
    for name, points in _series(_rows_of_calls(calls, open_since), step_metrics, is_counted).items():
        run.series[name] += points[len(run.series[name]) :]
    return run


def _summary(trial: TrialRun, last_values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each metric's last value or what `define_metric` asks for, unless tuner or the script has set it."""
    summary = {}
    for name, last in last_values.items():
        key = name if name == STEP or name.startswith("_") else trial.current_name(name)
        kinds = _defined(trial.statistics, key) or []
        values = (point.value for point in trial.series.get(name, ()))
        numbers = [value for value in values if isinstance(value, int | float) and not math.isnan(value)]
        if "none" not in kinds:
            summary[key] = {kind: _STATISTICS[kind](numbers) for kind in kinds if numbers} or last
    return summary | trial.facts


def _history_in(file: bytes) -> list[HistoryRecord]:
    return [record.history for record in map(Record.FromString, unpack(file)) if record.HasField("history")]


def row_times(file: bytes) -> set[float]:
    """Returns the times of the rows in a trial's `.wandb` file."""
    return {_values(row.item)["_timestamp"] for row in _history_in(file)}


def _history(trial: TrialRun, earlier: bytes) -> list[HistoryRecord]:
    """Returns the rows that the earlier file has, followed by rows for the points that it lacks.

    The server knows a row by its position, so a file that is sent again doubles nothing as long as its rows stay.
    """
    history = _history_in(earlier)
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
    summary = _summary(trial, {key: json.loads(value) for key, value in last_values.items()})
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
