"""Reads the `mlruns` folder in which a trial's script has logged."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from tuner.storage.store import Store
from tuner.views.trackers.series import Point
from tuner.views.trackers.trial_runs import ScriptRun

_FILE = re.compile(r"(.*?/mlruns/[^/.]+/[\da-f]{32})/(?:meta\.yaml|(metrics|params|tags|artifacts)/(.+))")


def script_runs(store: Store, paths: Iterable[str]) -> list[ScriptRun]:
    """Returns the runs among a trial's files, in the order in which they started."""
    runs: dict[str, ScriptRun] = defaultdict(ScriptRun)
    for found in filter(None, map(_FILE.fullmatch, sorted(paths))):
        path, (folder, kind, name) = found[0], found.groups()
        run = runs[folder]
        if kind == "artifacts":
            run.files[name] = path
            continue
        text = store.read(path).decode(errors="replace")
        if kind is None and (start := re.search(r"^start_time: (\d+)$", text, re.MULTILINE)):
            run.started = int(start[1]) / 1000
        elif name == "mlflow.parentRunId":
            run.is_nested = True
        elif kind == "params":
            run.config[name] = text
        elif kind == "tags" and not name.startswith("mlflow."):
            run.facts[name] = text
        elif kind == "metrics":
            for line in text.split("\n")[:-1]:  # the last may be half written
                with suppress(ValueError):  # or a kill may have left it so
                    milliseconds, value, step, *_ = line.split()
                    run.series[name].append(Point(int(step), int(milliseconds) / 1000, float(value)))
    return sorted(runs.values(), key=lambda run: (run.started, run.is_nested))
