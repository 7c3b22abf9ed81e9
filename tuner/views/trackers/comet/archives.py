"""Builds Comet's offline archives from the record. All that reaches Comet goes through one."""

from __future__ import annotations

import hashlib
import io
import json
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tuner.record.events import SearchEnded, StateChanged
from tuner.record.run import Run
from tuner.record.text import score_text
from tuner.spec.settings.blocks import Comet
from tuner.views.model.trials import TrialDetails, TrialRow
from tuner.views.trackers.comet.archive_files import (
    BEST_TAG,
    EXPERIMENT,
    FORMER_WINNERS,
    MESSAGES,
    NOTIFICATIONS,
    Archive,
    Message,
    archives_in,
    read_messages,
    with_files,
    write_messages,
)
from tuner.views.trackers.comet.experiment import ExperimentWriter
from tuner.views.trackers.comet.sdk import import_comet
from tuner.views.trackers.journal import Batch, Cursor, Entry, Journal

_AUTOMATIC_LOGGING = (
    "auto_log_co2",
    "auto_metric_logging",
    "auto_output_logging",
    "auto_param_logging",
    "log_code",
    "log_env_cpu",
    "log_env_details",
    "log_env_disk",
    "log_env_gpu",
    "log_env_host",
    "log_env_network",
    "log_git_metadata",
    "log_git_patch",
    "log_graph",
    "parse_args",
)
# The SDK stamps a message with the time at which it is logged. So each entry's own time is logged ahead of its
# messages, under this key, and is moved into them afterwards.
_TIME_KEY = "tuner.time"
_NO_MORE_ENTRIES = -1


def _milliseconds(time: float) -> int:
    return round(time * 1000)


def _with_own_times(messages: Iterable[Message], time: int) -> Iterator[Message]:
    for message in messages:
        payload = message["payload"]
        if message["type"] == "log_other" and payload["key"] == _TIME_KEY:
            if payload["value"] == _NO_MORE_ENTRIES:
                return  # what the SDK adds as it ends is about this process, and not about the trial
            time = payload["value"]
            continue
        if "local_timestamp" in payload:
            payload["local_timestamp"] = time
        yield message


class CometArchives:
    """Writes a run's entries to archives. Every archive of a trial has the same experiment key."""

    def __init__(self, run: Run, journal: Journal, settings: Comet) -> None:
        self.run = run
        self.journal = journal
        self.settings = settings
        self._store = run.store

    def resume(self) -> dict[int, Cursor]:
        """Returns how far the archives hold each trial. It deletes those that are damaged or follow a damaged one."""
        written: dict[int, Cursor] = {}
        for archive in archives_in(self._store):
            follows_on = archive.start == written.get(archive.trial, Cursor())
            if archive.is_sent or (follows_on and zipfile.is_zipfile(io.BytesIO(self._store.read(archive.path)))):
                written[archive.trial] = archive.end
            else:
                self._store.delete(archive.path)
        return written

    def write(self, trial: TrialDetails, batch: Batch) -> None:
        """Writes the archive of a batch."""
        entries = self.journal.entries(batch)
        with tempfile.TemporaryDirectory() as folder:
            experiment = self._start_experiment(batch.trial, folder)
            writer = ExperimentWriter(experiment, self.journal, trial, self.run.name, self.settings)
            try:
                for entry in entries:
                    experiment.log_other(_TIME_KEY, _milliseconds(entry.time))
                    writer.log(entry)
                experiment.log_other(_TIME_KEY, _NO_MORE_ENTRIES)
            finally:
                experiment.end()
            (file,) = Path(folder).glob("*.zip")
            former_winners = set()
            if any(entry is self.journal.last_ending for entry in entries):
                former_winners = self.journal.winners - {batch.trial}
                self._untag_unsent(former_winners)
            archive = Archive(batch.trial, batch.start, batch.end)
            self._store.write(archive.path, self._completed(file, trial, entries, former_winners))

    def _untag_unsent(self, trials: set[int]) -> None:
        """Takes what these trials' waiting archives say about the winner out of them."""
        for archive in archives_in(self._store):
            if archive.trial not in trials or archive.is_sent:
                continue
            with self._store.reading(archive.path) as file:
                with zipfile.ZipFile(file) as zipped:
                    experiment = json.loads(zipped.read(EXPERIMENT))
                experiment["tags"] = [tag for tag in experiment["tags"] if tag != BEST_TAG]
                files = {EXPERIMENT: json.dumps(experiment), FORMER_WINNERS: "[]"}
                self._store.write(archive.path, with_files(file, files))

    def _experiment_key(self, trial: int) -> str:
        return hashlib.sha1(f"{self.run.id} {trial}".encode()).hexdigest()

    def _start_experiment(self, trial: int, folder: str) -> Any:
        comet = import_comet()
        config = comet.ExperimentConfig(
            offline_directory=folder, display_summary_level=0, **dict.fromkeys(_AUTOMATIC_LOGGING, False)
        )
        experiment = comet.start(
            online=False,
            mode="get_or_create",
            experiment_key=self._experiment_key(trial),
            project=self.settings.project or comet.config.get_config("comet.project_name") or self.run.name,
            workspace=self.settings.workspace,
            experiment_config=config,
        )
        experiment.streamer.queue_timeout = 0.02  # ending waits one of these out, and it is a second by default
        return experiment

    def _completed(self, file: Path, trial: TrialDetails, entries: list[Entry], former_winners: set[int]) -> bytes:
        """Returns the archive with the events' own times, and with the notifications that the SDK drops offline."""
        with zipfile.ZipFile(file) as zipped:
            messages = read_messages(zipped.read(MESSAGES))
            experiment = json.loads(zipped.read(EXPERIMENT))
        started = _milliseconds(trial.created_at)
        experiment["start_time"] = started
        experiment["stop_time"] = _milliseconds(self.journal.last_active(trial.row.number))
        notifications = filter(None, (self._notification(trial.row, entry) for entry in entries))
        files = {
            MESSAGES: write_messages(_with_own_times(messages, started)),
            EXPERIMENT: json.dumps(experiment),
            NOTIFICATIONS: json.dumps(list(notifications)),
            FORMER_WINNERS: json.dumps([self._experiment_key(number) for number in sorted(former_winners)]),
        }
        return with_files(file, files)

    def _notification(self, trial: TrialRow, entry: Entry) -> dict[str, Any] | None:
        event = entry.event
        name = f"{self.run.name}: {trial.label}"
        if isinstance(event, SearchEnded) and self.settings.notify != "none":
            title = f"{self.run.name} {event.state}"
        elif isinstance(event, StateChanged) and event.state.is_finished and self.settings.notify == "trial":
            title = f"{name} {event.state}"
        else:
            return None
        data = {"trial": trial.number, "reason": event.reason, "score": score_text(entry.score)}
        return {"title": title, "status": event.state, "name": name, "data": data}
