"""Reads back what a search has left for its trackers."""

import json
import subprocess
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

TOKEN = "hf_" + "Zq7" * 9


def series_of(rows):
    series = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            series[name].append((row["step"], value))
    return series


def files_with_secrets(folder):
    secrets = [TOKEN.encode(), b"aB3dE5gH7j" * 2, b"Zk39" * 2]
    return [file for file in folder.rglob("*") if file.is_file() and any(map(file.read_bytes().__contains__, secrets))]


def offline_runs(folder):
    """Each `.wandb` file below a folder as W&B's own reader gives it, by its run's name."""
    reader = Path(find_spec("wandb").origin).with_name("bin") / "wandb-core"  # what `wandb leet inspect` runs
    runs = {}
    for file in folder.rglob("*.wandb"):
        options = ["--no-observability", "--json", "--run-file", file, file.parents[1]]
        printed = subprocess.check_output([reader, "leet", "inspect", *options])
        records = defaultdict(list)
        for record in map(json.loads, printed.splitlines()):
            records[record["type"]].append(record[record["type"]])
        (run,), (summary,), (ending,) = records["run"], records["summary"], records["exit"]
        assert run["display_name"] not in runs
        series = series_of(row["item"] for row in records["history"])
        runs[run["display_name"]] = (
            run | ending | {"series": series, "config": run["config"]["update"], "summary": summary["update"]}
        )
    return runs
