"""`tuner sync`: sends each tracker what it lacks of a run that has stopped."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from tuner.errors import InputError, SearchFailed
from tuner.record.code.origin import search_folder
from tuner.record.run import Run
from tuner.spec.command_line.overrides import Override
from tuner.spec.loading.merging import merged_document
from tuner.spec.loading.secret_values import restore_secrets
from tuner.spec.settings.blocks import Tracking
from tuner.spec.settings.validation import validated
from tuner.views.trackers.follower import TRACKERS

HIDDEN = "<secret"  # how a placeholder starts


def _with_servers(tracking: Any) -> dict[str, Any]:
    """Returns the settings of those trackers in a `tracking` block that are on and have a server."""
    if not isinstance(tracking, dict):
        return {}
    keys = [key for key, known in TRACKERS.items() if known.has_server]
    return {key: tracking[key] for key in keys if tracking.get(key) not in (None, False)}


def _written_trackers(run: Run) -> dict[str, Any]:
    """Returns the trackers of a run. Its search file is asked if it had none, or if a secret was left out of them."""
    driver = run.state.drivers[-1]
    recorded = _with_servers(driver.settings["tracking"])
    if recorded and HIDDEN not in str(recorded):
        return recorded
    with suppress(InputError):  # the file has gone, or the search was given as a dict
        file = Path(search_folder(run.store, driver) or driver.folder, driver.search_file)
        return recorded | _with_servers(merged_document(file, [("base", {})]).data.get("tracking"))
    return recorded


def _trackers_to_sync(run: Run, overrides: Sequence[Override]) -> dict[str, Any]:
    for key, _ in overrides:
        if key.split(".")[0] != "tracking":
            raise InputError(f"{key}: only keys under `tracking` can be set here, like tracking.mlflow.uri=URI.")
    written = _written_trackers(run)
    if not written and not overrides:
        written = {"comet": True}
    document = merged_document({"tracking": written, "base": {}}, list(overrides))
    tracking, faults = validated(Tracking, document.data["tracking"])
    if tracking:
        faults += tracking.missing_packages()
        if tracking.mlflow and HIDDEN in str(tracking.mlflow.uri):
            faults.append((("mlflow", "uri"), "a run stores no password. Give it again, like tracking.mlflow.uri=URI."))
    for path, message in faults:
        document.fault(("tracking", *path), message)
    if tracking is None or document.faults:
        raise InputError(*document.faults)
    return _with_servers(tracking.model_dump())


def sync_run(run: Run, overrides: Sequence[Override] = ()) -> str:
    """Sends each tracker what it lacks, and returns what to tell the user.

    Args:
        run: The run.
        overrides: Values for keys under `tracking`, which go before the run's own.

    Raises:
        SearchFailed: If a tracker still lacks something. The others have been sent theirs.
    """
    if not run.state.drivers:
        return "This run has nothing to send."
    driver = run.state.drivers[-1]
    restore_secrets(run.store, driver)
    trackers = _trackers_to_sync(run, overrides)
    if not trackers:
        raise InputError("No tracker with a server is on. Name one, like tracking.wandb=true.")
    if run.is_live and (own := trackers.keys() & _with_servers(driver.settings["tracking"]).keys()):
        name = TRACKERS[min(own)].name
        raise InputError(
            f"{run.store}: this search is running, and keeps {name} up to date itself. Sync it once it has stopped."
        )
    lines = []
    failures = []
    for key, settings in trackers.items():
        with closing(resolve_name(TRACKERS[key].path)(run, settings)) as tracker:
            try:
                lines.append(tracker.sync())
            except SearchFailed as error:
                failures.append(str(error))
    if failures:
        raise SearchFailed("\n".join(["\nerror: ".join(failures), *lines]))  # the terminal marks only the first line
    return "\n".join(lines)
