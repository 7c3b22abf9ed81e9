"""Several runs side by side: their winners, and all that differs between them."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuner.errors import InputError
from tuner.record.code.archive import snapshot_files
from tuner.record.code.snapshot import PROJECT
from tuner.record.run import Run
from tuner.record.text import first_few, one_line
from tuner.record.values import fingerprint, flattened
from tuner.runners.command.models import kinds
from tuner.secrets.placeholders import names_in
from tuner.secrets.redaction import redact
from tuner.secrets.saved_files import as_text
from tuner.views.model.runs import RunRow, run_row
from tuner.views.model.trials import TrialRow, TrialTable

UNKNOWN_CODE = "The code cannot be compared."
TRACKERS_FOLDERS = {"wandb", "mlruns", "mlartifacts", "lightning_logs"}


@dataclass(frozen=True)
class Difference:
    """A key that does not have one value in all runs. Each list has an entry for each run."""

    key: str
    values: list[Any]  # None where the run lacks the key
    is_present: list[bool]


@dataclass(frozen=True)
class CodeDifference:
    """A file that is not the same in all runs' copies of the code. Each list has an entry for each run."""

    path: str
    versions: list[int | None]  # equal for equal content, counted from 1, and None where the run lacks the file
    diffs: list[str]  # unified, against the first run; empty where it is the same


@dataclass(frozen=True)
class Comparison:
    """Runs side by side, each as its latest driver had it. Each list of runs' parts is in the order of `runs`."""

    runs: list[RunRow]
    winners: list[TrialRow | None]
    space: list[Difference]  # by the key as it is written, like `allocate|lr`
    base: list[Difference]  # by dotted path
    settings: list[Difference]  # the task, the objective, the search, the loop and the rest
    environment: list[Difference]  # the git commit, and the versions of packages
    code: list[CodeDifference]  # empty too where a copy of the code is damaged
    other_files: list[str]  # the paths of the logs, tables, plots and binary files that differ
    warnings: list[str]  # why scores, code or secrets cannot be compared


def other_files_text(comparison: Comparison) -> str | None:
    """Names the files that differ and are not code, if there are any."""
    if not comparison.other_files:
        return None
    return f"Files that differ and are not code: {first_few(list(map(one_line, comparison.other_files)))}."


def differences(mappings: Sequence[Mapping[str, Any]]) -> list[Difference]:
    """Returns the keys that some of the mappings lack, or give another value."""
    found = []
    for key in dict.fromkeys(key for mapping in mappings for key in mapping):
        values = [mapping.get(key) for mapping in mappings]
        is_present = [key in mapping for mapping in mappings]
        if len(set(map(fingerprint, values))) > 1 or not all(is_present):
            found.append(Difference(key, values, is_present))
    return found


def _space(run: Run) -> dict[str, Any]:
    """Returns the space as it was written, or as far as an Optuna objective has defined it."""
    defined = {
        name: {key: dimension[key] for key in ("options", "low", "high", "log", "step") if key in dimension}
        for name, dimension in run.state.study.space.items()
    }
    return defined or run.state.drivers[-1].written_space


def _settings(run: Run) -> dict[str, Any]:
    """Returns the settings by dotted path. Those that are off are left out, as an earlier release left them out."""
    driver = run.state.drivers[-1]
    task = {"command": " ".join(driver.command)} if driver.command else {"task": driver.task}
    settings = flattened({**task, "loop": driver.loop, **driver.settings})
    return {key: value for key, value in settings.items() if value not in (None, [], {})}


def _environment(run: Run) -> dict[str, Any]:
    driver = run.state.drivers[-1]
    return flattened({"git": driver.git} if driver.git else {}) | driver.packages


def _unified_diff(path: str, old: bytes | None, new: bytes | None) -> str:
    before, after = ((as_text(content or b"") or "").splitlines() for content in (old, new))
    return redact("\n".join(difflib.unified_diff(before, after, path, path, lineterm="")))


def _search_file(run: Run) -> str:
    """Returns the name that the run's search file has in another run's copy of the same folder."""
    driver = run.state.drivers[-1]
    folder = driver.folder or os.curdir
    root = os.path.join(folder, driver.root_from_folder)
    return f"{PROJECT}/{os.path.relpath(os.path.join(folder, driver.search_file), root)}"


def _may_be_code(path: str, contents: Sequence[bytes]) -> bool:
    """Returns whether a file is text that a person writes, unlike what a training leaves beside the code."""
    is_trackers = not path.endswith(".py") and not TRACKERS_FOLDERS.isdisjoint(path.split("/")[:-1])
    return not is_trackers and not kinds.is_log(path) and all(as_text(content) is not None for content in contents)


def _file_differences(runs: Sequence[Run]) -> tuple[list[CodeDifference], list[str]]:
    """Returns how the runs' code differs, and the paths of the other files that differ."""
    snapshots = [snapshot_files(run.store, run.state.drivers[-1].code) for run in runs]
    code = []
    other_files = []
    # A run's copy lacks its own search file, whose content is compared as the space, the base and the settings.
    for name in sorted({name for snapshot in snapshots for name in snapshot} - set(map(_search_file, runs))):
        contents = [snapshot.get(name) for snapshot in snapshots]
        if len(set(contents)) == 1:
            continue
        path = name.removeprefix(f"{PROJECT}/")
        distinct = list(dict.fromkeys(content for content in contents if content is not None))
        if not _may_be_code(path, distinct):
            other_files.append(path)
            continue
        versions = [None if content is None else distinct.index(content) + 1 for content in contents]
        code.append(CodeDifference(path, versions, [_unified_diff(path, contents[0], own) for own in contents]))
    return code, other_files


def compare(runs: Sequence[Run]) -> Comparison:
    """Returns the runs side by side.

    Raises:
        InputError: If a run has not recorded its settings.

    Example:
        >>> compare([Run("runs/digits"), Run("runs/digits-wide")]).base
        [Difference(key='width', values=[64, 256], is_present=[True, True])]
    """
    for run in runs:
        if not run.state.drivers:
            raise InputError(f"{run.store}: this run has no settings on record to compare. Run its search again.")
    warnings = []
    if len({(run.state.objective.metric, run.state.objective.mode) for run in runs}) > 1:
        warnings.append("These runs have different objectives, so their scores cannot be compared.")
    try:
        code, other_files = _file_differences(runs)
    except InputError as error:
        code, other_files = [], []
        warnings.append(f"{UNKNOWN_CODE} {error}")
    drivers = [run.state.drivers[-1] for run in runs]
    if secrets := names_in([(driver.written_base, driver.written_space, driver.command) for driver in drivers]):
        warnings.append(f"A run stores no secrets, so these may differ unseen: {first_few(secrets)}.")
    return Comparison(
        runs=[run_row(run) for run in runs],
        winners=[TrialTable(run.state).winner() for run in runs],
        space=differences([_space(run) for run in runs]),
        base=differences([flattened(driver.written_base) for driver in drivers]),
        settings=differences([_settings(run) for run in runs]),
        environment=differences([_environment(run) for run in runs]),
        code=code,
        other_files=other_files,
        warnings=warnings,
    )
