"""Builds Comet's offline archives from the record. All that reaches Comet goes through one."""

from __future__ import annotations

import hashlib
import io
import json
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tuner.record.events import SearchEnded, StateChanged
from tuner.record.text import score_text
from tuner.record.trials import TrialRecord
from tuner.spec.settings.blocks import Comet
from tuner.views.trackers.comet import archive_files
from tuner.views.trackers.comet.archive_files import Message, Part
from tuner.views.trackers.comet.experiment import ExperimentWriter
from tuner.views.trackers.comet.sdk import import_comet
from tuner.views.trackers.journal import Cursor, Entry, Journal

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


def _is_over(trial: TrialRecord) -> bool:
    """Returns whether nothing more is expected of the trial."""
    if not trial.state.is_finished:
        return False
    if trial.origin.loop.get("final") != "all":
        return True
    return all(repeat.final for repeat in trial.repeats if repeat.weights)


class CometArchives:
    """Writes a run's entries to archives. Every archive of a trial has the same experiment key.

    Args:
        journal: The run's entries.
        name: The run's name.
        run_id: The run's id, from which the experiment keys are derived.
        settings: The search file's `tracking.comet`.
    """

    def __init__(self, journal: Journal, name: str, run_id: str, settings: Comet) -> None:
        self._journal = journal
        self._store = journal.store
        self._name = name
        self._run_id = run_id
        self._settings = settings
        self._archived: dict[int, Cursor] = defaultdict(Cursor)
        for part in archive_files.parts_in(self._store):
            if part.is_sent or self._is_usable(part):
                self._archived[part.trial] = part.end
            else:
                self._store.delete(part.path)

    def missing(self, *, unfinished_too: bool) -> list[Part]:
        """Returns the parts that have no archive yet."""
        # The leader counts as unfinished, since the end of the search may yet be added to its experiment.
        leader = self._journal.state.winner()
        missing = []
        for trial in self._journal.state.all_trials():
            number = trial.number
            start = self._archived[number]
            recorded = self._journal.end_of(number)
            # A crash can take lines from the ledger that an archive already holds.
            end = Cursor(max(start.events, recorded.events), max(start.logs, recorded.logs))
            is_settled = _is_over(trial) and trial is not leader
            if end != start and (unfinished_too or is_settled):
                missing.append(Part(number, start, end))
        return missing

    def build(self, part: Part) -> None:
        """Writes the part's archive to the run."""
        trial = self._journal.state.trial(part.trial)
        entries = self._journal.between(part.trial, part.start, part.end)
        with tempfile.TemporaryDirectory() as folder:
            experiment = self._start_experiment(trial, folder)
            writer = ExperimentWriter(experiment, self._journal, trial, self._name, self._settings)
            try:
                for entry in entries:
                    experiment.log_other(_TIME_KEY, _milliseconds(entry.time))
                    writer.log(entry)
                experiment.log_other(_TIME_KEY, _NO_MORE_ENTRIES)
            finally:
                experiment.end()
            (archive,) = Path(folder).glob("*.zip")
            former_winners = set()
            if any(entry is self._journal.last_ending for entry in entries):
                former_winners = self._journal.speakers - {trial.number}
                self._untag_unsent(former_winners)
            self._store.write(part.path, self._completed(archive, trial, entries, former_winners))
        self._archived[part.trial] = part.end

    def _untag_unsent(self, trials: set[int]) -> None:
        """Takes what these trials' waiting archives say about the winner out of them."""
        for part in archive_files.parts_in(self._store):
            if part.trial not in trials or part.is_sent:
                continue
            with self._store.reading(part.path) as archive:
                with zipfile.ZipFile(archive) as zipped:
                    experiment = json.loads(zipped.read(archive_files.EXPERIMENT))
                experiment["tags"] = [tag for tag in experiment["tags"] if tag != archive_files.BEST_TAG]
                files = {archive_files.EXPERIMENT: json.dumps(experiment), archive_files.FORMER_WINNERS: "[]"}
                self._store.write(part.path, archive_files.with_files(archive, files))

    def _experiment_key(self, trial: int) -> str:
        return hashlib.sha1(f"{self._run_id} {trial}".encode()).hexdigest()

    def _is_usable(self, part: Part) -> bool:
        """Returns whether an archive is whole, and follows on from the ones before it."""
        if part.start != self._archived[part.trial]:
            return False
        return zipfile.is_zipfile(io.BytesIO(self._store.read(part.path)))

    def _start_experiment(self, trial: TrialRecord, folder: str) -> Any:
        comet = import_comet()
        config = comet.ExperimentConfig(
            offline_directory=folder, display_summary_level=0, **dict.fromkeys(_AUTOMATIC_LOGGING, False)
        )
        experiment = comet.start(
            online=False,
            mode="get_or_create",
            experiment_key=self._experiment_key(trial.number),
            project=self._settings.project or comet.config.get_config("comet.project_name") or self._name,
            workspace=self._settings.workspace,
            experiment_config=config,
        )
        experiment.streamer.queue_timeout = 0.02  # ending waits one of these out, and it is a second by default
        return experiment

    def _completed(self, archive: Path, trial: TrialRecord, entries: list[Entry], former_winners: set[int]) -> bytes:
        """Returns the archive with the events' own times, and with the notifications that the SDK drops offline."""
        with zipfile.ZipFile(archive) as zipped:
            messages = archive_files.read_messages(zipped.read(archive_files.MESSAGES))
            experiment = json.loads(zipped.read(archive_files.EXPERIMENT))
        started = _milliseconds(trial.origin.time)
        experiment["start_time"] = started
        experiment["stop_time"] = _milliseconds(self._journal.last_active(trial.number))
        notifications = filter(None, (self._notification(trial, entry) for entry in entries))
        files = {
            archive_files.MESSAGES: archive_files.write_messages(_with_own_times(messages, started)),
            archive_files.EXPERIMENT: json.dumps(experiment),
            archive_files.NOTIFICATIONS: json.dumps(list(notifications)),
            archive_files.FORMER_WINNERS: json.dumps(
                [self._experiment_key(number) for number in sorted(former_winners)]
            ),
        }
        return archive_files.with_files(archive, files)

    def _notification(self, trial: TrialRecord, entry: Entry) -> dict[str, Any] | None:
        event = entry.event
        name = f"{self._name}: {trial.label}"
        if isinstance(event, SearchEnded) and self._settings.notify != "none":
            title = f"{self._name} {event.state}"
        elif isinstance(event, StateChanged) and event.state.is_finished and self._settings.notify == "trial":
            title = f"{name} {event.state}"
        else:
            return None
        data = {"trial": trial.number, "reason": event.reason, "score": score_text(entry.score)}
        return {"title": title, "status": event.state, "name": name, "data": data}
