"""Keeps an offline W&B run for each trial in the run's folder, and sends those with `wandb sync`."""

from __future__ import annotations

import hashlib
import io
import os
import posixpath
import re
import shutil
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import requests
import wandb

from tuner.core.files import MediaFile
from tuner.core.states import TrialState
from tuner.core.tracking import WANDB_SCRIPT_LOG, wandb_run_id
from tuner.record.run import Run
from tuner.runners.command.startup.tuner_hooks.wandb_calls import CALLS_FILE
from tuner.spec.settings.blocks import Wandb
from tuner.views.trackers.sending import Result, explain, seconds_to_send
from tuner.views.trackers.trial_runs import ScriptRun, TrialRun, TrialRunTracker, file_to_send
from tuner.views.trackers.wandb.records import row_times, run_file, script_run

FOLDER = "wandb"
SYNCED = ".synced"  # the marker that `wandb sync` puts beside a file that it has sent
RUNS_AT_ONCE = 20  # for one `wandb sync`
_SCRIPT_FILE = re.compile(rf".*/wandb/offline-run-[^/]+/run-[^/]+(\.wandb|{re.escape(WANDB_SCRIPT_LOG)})")


class WandbTracker(TrialRunTracker):
    """Rewrites a trial's file whenever it changes. A file without a marker beside it waits to be sent."""

    name = "W&B"
    folder = FOLDER
    api_path = "/graphql"
    send_seconds = 30  # `wandb sync` takes seconds to start, and sends a running trial's whole file each time
    settings: Wandb

    def __init__(self, run: Run, settings: Any) -> None:
        self._own_settings = wandb.Settings()
        self._own_settings.update_from_system_settings()
        self._own_settings.update_from_env_vars(dict(os.environ))
        self._store = run.store
        super().__init__(run, Wandb.model_validate(settings))

    def is_offline(self) -> bool:
        return self.settings.offline or self._own_settings.mode in ("offline", "dryrun", "disabled")

    def missing_key(self) -> str | None:
        own = self._own_settings
        if own.api_key or own.identity_token_file or requests.utils.get_netrc_auth(own.base_url):
            return None
        return "W&B has no API key (set WANDB_API_KEY, or run `wandb login`)"

    def read_script_runs(self, sizes: dict[str, int], open_since: float) -> list[ScriptRun]:
        runs = []
        for path in sorted(filter(_SCRIPT_FILE.fullmatch, sizes), key=lambda path: path.split("/")[-2]):
            folder = posixpath.dirname(path)
            calls = self._store.read(f"{folder}/{CALLS_FILE}") if f"{folder}/{CALLS_FILE}" in sizes else None
            run = script_run(self._store.read(path), calls, open_since)
            media = (name for name in sizes if name.startswith(f"{folder}/files/media/"))
            run.files = {posixpath.relpath(name, f"{folder}/files"): name for name in media}
            runs.append(run)
        return runs

    def lasting_times(self, trial: TrialRun) -> set[float]:
        path = self._path_of(trial)
        return row_times(self._store.read(path)) if self._store.size(path) else set()

    def prepare(self, trial: TrialRun) -> None:
        path = self._path_of(trial)
        folder = posixpath.dirname(path)
        held = self._store.sizes(folder)
        if trial.state is not TrialState.RUNNING:  # or every round would upload them again
            self._add_media(trial)
        for name, source in trial.files.items():
            if f"{folder}/files/{name}" not in held:
                with file_to_send(self._store, source) as media:
                    self._store.write(f"{folder}/files/{name}", media.read_bytes())

        identity = {
            "run_id": wandb_run_id(self.run.id, trial.number),
            "run_group": self.run.name,
            "project": self.settings.project or self._own_settings.project or re.sub(r"[/\\#?%:]", "-", self.run.name),
            "entity": self.settings.entity or self._own_settings.entity,
        }
        earlier = self._store.read(path) if path in held else b""
        file = run_file(trial, earlier, identity)
        # A running trial is sent even without news, or W&B would take it to have crashed.
        if path + SYNCED in held and (file != earlier or trial.state is TrialState.RUNNING):
            self._store.delete(path + SYNCED)  # first, so that no kill leaves it beside a newer file
        if file != earlier:
            self._store.write(path, file)

    def count_waiting(self) -> int:
        return len(self._waiting(self._store.sizes(FOLDER)))

    def server(self) -> str:
        return self._own_settings.base_url.rstrip("/")

    def send(self, running: list[int]) -> Result:
        sizes = self._store.sizes(FOLDER)
        waiting = self._waiting(sizes)
        result = Result()
        for first in range(0, len(waiting), RUNS_AT_ONCE):
            part = self._sync(waiting[first : first + RUNS_AT_ONCE], sizes)
            if not part.is_reachable:
                return part
            result.failure = result.failure or part.failure
        return result

    def _path_of(self, trial: TrialRun) -> str:
        run_id = wandb_run_id(self.run.id, trial.number)
        started = datetime.fromtimestamp(trial.started, UTC)
        return f"{FOLDER}/offline-run-{started:%Y%m%d_%H%M%S}-{run_id}/run-{run_id}.wandb"

    def _waiting(self, sizes: dict[str, int]) -> list[str]:
        files = (path for path in sizes if re.fullmatch(rf"{FOLDER}/offline-run-[^/]+/run-[^/]+\.wandb", path))
        return sorted(path for path in files if path + SYNCED not in sizes)

    def _add_media(self, trial: TrialRun) -> None:
        """Adds the trial's figures to its files, and its images to its history as well."""
        for name, points in trial.media.items():
            for point in points:
                media: MediaFile = point.value
                if self._store.size(media.path):
                    in_wandb = f"media/{media.path.split('/', 2)[-1]}"
                    trial.files[in_wandb] = media.path
                    if media.kind == "image":
                        trial.series[name].append(point._replace(value=_image(in_wandb, self._store.read(media.path))))

    def _sync(self, paths: list[str], sizes: dict[str, int]) -> Result:
        """Runs `wandb sync` on a local copy of these files' folders, and marks those that have arrived."""
        folders = tuple(f"{posixpath.dirname(path)}/" for path in paths)
        needed = [path for path in sizes if path.startswith(folders)]
        scratch = self.run.state.drivers[-1].scratch  # which the driver removes even if it has to kill this process
        with tempfile.TemporaryDirectory(
            dir=scratch if os.path.isdir(scratch) else None, ignore_cleanup_errors=True
        ) as copy:
            for folder in folders:
                Path(copy, folder, "files").mkdir(parents=True)  # W&B writes the config and the summary there
            for path in needed:
                Path(copy, path).parent.mkdir(parents=True, exist_ok=True)
                with self._store.reading(path) as file:
                    shutil.copyfile(file, Path(copy, path))
            printed, has_stalled = _run_wandb_sync(paths, copy, seconds_to_send(sum(map(sizes.__getitem__, needed))))
            marked = [path for path in paths if Path(copy, path + SYNCED).exists()]

        # `wandb sync` also marks a run whose history the server has refused. Only a line with the run's id tells.
        errors = [line for line in printed if line.startswith("wandb: ERROR")]
        refused = set(re.findall(r"([\w-]+)\] ", "\n".join(errors)))
        sent = [path for path in marked if Path(path).stem.removeprefix("run-") not in refused]
        for path in sent:
            self._store.write(path + SYNCED, b"")
        if has_stalled:
            return Result("it stalled", is_reachable=False)
        if sent == paths:
            return Result()
        why = errors[0] if errors else "".join(printed[-1:]) or "`wandb sync` was killed"
        return Result(explain(why.removeprefix("wandb: ERROR ").split(". ")[0]))


def _run_wandb_sync(paths: list[str], folder: str, seconds: float) -> tuple[list[str], bool]:
    """Returns the lines that `wandb sync` has printed, and whether it had to be stopped."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:  # W&B's own child could keep a pipe open
        has_stalled = False
        try:
            subprocess.run(
                [sys.executable, "-P", "-m", "wandb", "sync", *(Path(folder, path) for path in paths)],
                env=os.environ | {"WANDB_MODE": "online", "WANDB_DIR": folder, "WANDB_SILENT": "false"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=seconds,
                check=False,
            )
        except subprocess.TimeoutExpired:
            has_stalled = True
        output.seek(0)
        return output.read().splitlines(), has_stalled


def _image(path: str, content: bytes) -> dict[str, Any]:
    """Returns what stands for an image in a history row."""
    import PIL.Image

    width, height = PIL.Image.open(io.BytesIO(content)).size
    file = {"path": path, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    return {"_type": "image-file", "format": path.rpartition(".")[2], "width": width, "height": height, **file}
