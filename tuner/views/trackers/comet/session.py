"""Sends archives to Comet in rounds, and keeps the experiments of running trials alive between them."""

from __future__ import annotations

import json
import os
import re
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tuner.record.text import one_line
from tuner.storage.store import Store
from tuner.views.trackers.comet.archive_files import (
    FORMER_WINNERS,
    MESSAGES,
    NOTIFICATIONS,
    SENT,
    Archive,
    Message,
    archives_in,
    read_messages,
    with_files,
    write_messages,
)
from tuner.views.trackers.journal import Cursor
from tuner.views.trackers.sending import Result, seconds_to_send

if TYPE_CHECKING:
    from tuner.views.trackers.comet.sender import ArchiveSender

MAX_ASSET_TRIES = 3  # for an asset at which the server itself fails
TRIES = "tuner_tries"  # the key under which a message counts them


@dataclass(frozen=True)
class Request:
    """Asks for every unsent archive to be sent. The experiments of trials that are not `running` are ended."""

    running: list[int]
    project: str | None
    workspace: str | None


def answer(result: Result) -> None:
    """Ends a round, with a line for the `Uploader` that asked for it."""
    print(json.dumps(asdict(result)), flush=True)


def give_up(reason: str) -> NoReturn:
    """Ends the round and the process, which is the only way out of a call that has stalled."""
    answer(Result(failure=reason, is_reachable=False))
    os._exit(1)


@contextmanager
def _time_limit(size: int = 0) -> Iterator[None]:
    """Ends the process if sending this many bytes takes too long."""
    timer = threading.Timer(seconds_to_send(size), give_up, ["it stalled"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _status_of(error: Exception) -> int | None:
    """Returns the HTTP status with which an upload failed. The SDK gives it only within its message."""
    match = re.search(r"\((\d{3})\)", str(error))
    return int(match[1]) if match else None


def _is_refused_for_good(asset: Message, error: Exception) -> bool:
    from comet_ml.exceptions import BackendCustomError, UploadLimitReachedException

    if isinstance(error, BackendCustomError | UploadLimitReachedException):
        return True
    status = _status_of(error)
    if status in (None, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
        return False
    asset[TRIES] = asset.get(TRIES, 0) + 1
    return status < HTTPStatus.INTERNAL_SERVER_ERROR or asset[TRIES] >= MAX_ASSET_TRIES


def _asset_name(asset: Message) -> str:
    payload = asset["payload"]
    params = payload["additional_params"] or {}
    name = params.get("figName") or (payload["metadata"] or {}).get("name") or params.get("fileName")
    if params.get("step") is None:
        return repr(name)
    return f"{name!r} at step {params['step']}"


@dataclass
class _Experiment:
    """A trial's experiment, while this process has it open."""

    handshake: Any
    sender: ArchiveSender  # that of its latest archive


class Session:
    """Sends archives, and keeps each experiment open for as long as its trial runs."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key
        self._open: dict[int, _Experiment] = {}
        self._running: list[int] = []
        self._heartbeat_seconds = 0.0  # until Comet has said
        self._status_lock = threading.Lock()  # or a late heartbeat could revive an experiment that has ended

    def _set_alive(self, experiment: _Experiment, is_alive: bool) -> None:
        """Tells Comet whether the experiment runs. The answer says how often it wants to hear that."""
        handshake = experiment.handshake
        connection: Any = experiment.sender.connection  # it answers None only without a run's id
        milliseconds, *_ = connection.update_experiment_status(handshake.run_id, handshake.project_id, is_alive)
        is_first = not self._heartbeat_seconds
        self._heartbeat_seconds = milliseconds / 1000
        if is_first:
            threading.Thread(target=self._keep_alive, daemon=True).start()

    def _keep_alive(self) -> NoReturn:
        while True:
            time.sleep(self._heartbeat_seconds)
            with self._status_lock:
                for experiment in filter(None, map(self._open.get, self._running)):
                    with suppress(Exception):  # the next round reports an outage
                        self._set_alive(experiment, True)

    def send_round(self, request: Request) -> Result:
        """Sends every unsent archive. Whatever goes wrong with one trial, the others are still sent."""
        from comet_ml.exceptions import CometRestApiException, ExperimentNotFound

        self._running = request.running
        result = Result()
        by_trial: dict[int, list[Archive]] = {number: [] for number in self._open}
        for archive in archives_in(self._store):
            by_trial.setdefault(archive.trial, []).append(archive)
        for number, archives in by_trial.items():
            try:
                self._send_trial(archives, request, result)
                if number in self._open and number not in request.running:
                    self._end(number)
            except (CometRestApiException, ExperimentNotFound) as error:
                result.failure = f"trial {number}: {self.explain(error)}"
        return result

    def _send_trial(self, archives: list[Archive], request: Request, result: Result) -> None:
        markers = []
        for archive in archives:
            if archive.is_sent:
                markers.append(archive)
                continue
            is_whole = self._send(archive, request, result)
            if is_whole:
                self._store.write(archive.path + SENT, b"")
                self._store.delete(archive.path)
                markers.append(archive)
            elif self._open[archive.trial].sender.errors:
                return  # the trial's later states have to arrive after this one's
        if len(markers) == len(archives):
            for archive in markers[:-1]:  # the last marker says how far the trial has been sent
                self._store.delete(archive.path + SENT)

    def _send(self, archive: Archive, request: Request, result: Result) -> bool:
        """Sends an archive, and returns whether that is done with. If not, it keeps only what is still to be sent."""
        from tuner.views.trackers.comet.sender import ArchiveSender

        with self._store.reading(archive.path) as file, tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            with zipfile.ZipFile(file) as zipped:
                zipped.extractall(folder)
            with _time_limit(file.stat().st_size):
                sender = ArchiveSender(folder, self._key, request.project, request.workspace)
                self._deliver(archive, sender)
                if (folder / FORMER_WINNERS).exists():
                    for key in json.loads((folder / FORMER_WINNERS).read_text()):
                        sender.untag(key)
                notifications = self._notify(sender, json.loads((folder / NOTIFICATIONS).read_text()), result)
            messages = read_messages((folder / MESSAGES).read_bytes())
            left = self._left_to_send(archive.trial, sender, messages, result)
            if not left and not notifications and not sender.errors:
                return True
            files = {
                MESSAGES: write_messages(left),
                NOTIFICATIONS: json.dumps(notifications),
            }
            self._store.write(archive.path, with_files(file, files))
            return False

    def _deliver(self, archive: Archive, sender: ArchiveSender) -> None:
        if archive.trial in self._open:
            experiment = self._open[archive.trial]
            sender.is_in_doubt = experiment.sender.is_in_doubt or not experiment.sender.has_sent_metrics
            experiment.sender = sender
        else:
            experiment = _Experiment(sender.open_experiment(), sender)
            self._open[archive.trial] = experiment
            if archive.trial in self._running:
                self._set_alive(experiment, True)
        sender.send_to(experiment.handshake)
        if archive.start == Cursor():
            try:
                sender.set_times(sender.start_time, None)
            except Exception as error:
                sender.errors.append(error)

    def _notify(self, sender: ArchiveSender, notes: list[dict[str, Any]], result: Result) -> list[dict[str, Any]]:
        """Sends notifications once the results that they announce have arrived. Returns those still to be sent."""
        if sender.errors:
            return notes
        for index, note in enumerate(notes):
            try:
                sender.notify(note)
            except Exception as error:
                result.failure = f"a notification failed: {self.explain(error)}"
                return notes[index:]
        return []

    def _left_to_send(
        self, trial: int, sender: ArchiveSender, messages: list[Message], result: Result
    ) -> list[Message]:
        if sender.errors:
            result.failure = f"trial {trial}: {self.explain(sender.errors[0])}"
        left = []
        for message in messages:
            if sender.has_sent(message):
                continue
            if message["type"] == "file_upload":
                error = sender.asset_errors[Path(message["payload"]["file_path"]).name]
                status = _status_of(error)
                why = f"status {status}" if status else self.explain(error)
                asset = f"{_asset_name(message)} of trial {trial} ({why})"
                if _is_refused_for_good(message, error):
                    result.skipped.append(asset)
                    continue
                result.failure = result.failure or f"it did not take {asset}"
            left.append(message)
        return left

    def _end(self, number: int) -> None:
        with _time_limit(), self._status_lock:
            experiment = self._open.pop(number)
            self._set_alive(experiment, False)
            experiment.sender.set_times(None, experiment.sender.stop_time)

    def explain(self, error: Exception) -> str:
        """Returns an error as one line without the API key."""
        return one_line(f"{type(error).__name__}: {error}".replace(self._key, "<key>"), 300)
