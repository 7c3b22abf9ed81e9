"""Keeps an MLflow run for each trial, under one for the search. The server itself says what it has."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.entities import Run as MlflowRun
from mlflow.exceptions import MlflowException, RestException

from tuner.core.states import SearchState, TrialState
from tuner.record.run import Run
from tuner.record.values import flattened
from tuner.spec.settings.blocks import Mlflow
from tuner.views.trackers.mlflow.script_store import script_runs
from tuner.views.trackers.sending import Result, explain
from tuner.views.trackers.trial_runs import ScriptRun, TrialRun, TrialRunTracker, file_to_send

T = TypeVar("T")

# The tags by which a run is found again, and the one that is written last and says which version of it is whole.
SEARCH_TAG = "tuner.search_id"
TRIAL_TAG = "tuner.trial"
DIGEST_TAG = "tuner.digest"
RESTARTS_TAG = "tuner.restarts"
BEST_TAG = "best"
SEARCH = "search"  # in the place of a trial's number
MAX_KEY_LENGTH = 250
MAX_VALUE_LENGTH = 5000
_TRIAL_STATUSES = {
    TrialState.RUNNING: "RUNNING",
    TrialState.PAUSED: "SCHEDULED",
    TrialState.DIVERGED: "FAILED",
    TrialState.FAILED: "FAILED",
}
_SEARCH_STATUSES = {SearchState.COMPLETED: "FINISHED", SearchState.FAILED: "FAILED", SearchState.INTERRUPTED: "KILLED"}


def _milliseconds(time: float) -> int:
    return round(time * 1000)


def _with_valid_keys(values: Mapping[str, T]) -> dict[str, T]:
    """Puts `_` for what MLflow refuses in a name: some characters, and whatever is no plain relative path."""
    valid: dict[str, T] = {}
    for name, value in values.items():
        parts = re.sub(r"[^/\w.\- :]", "_", str(name))[:MAX_KEY_LENGTH].split("/")
        key = "/".join(re.sub(r"^(\.?$|\.\.)", "_", part) for part in parts)
        while key != name and (key in values or key in valid):
            key += "_"
        valid[key] = value
    return valid


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value)[:MAX_VALUE_LENGTH] for key, value in _with_valid_keys(values).items()}


def _is_refusal(error: Exception) -> bool:
    """Returns whether the server has answered, and objects to this one request."""
    if not isinstance(error, MlflowException):
        return False
    status = error.get_http_status_code()
    return status < HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.TOO_MANY_REQUESTS


def _is_server_error(error: Exception) -> bool:
    """Returns whether the server has answered with status 500.

    Its file store does so whenever it reads a run that another request is writing. After a timeout or a gateway's
    error, a request may still be under way, and a round that followed at once would send its points again.
    """
    if isinstance(error, RestException):
        return bool(error.get_http_status_code() == HTTPStatus.INTERNAL_SERVER_ERROR)
    # An answer that is not MLflow's own JSON leaves its status only in the text, as a timeout has that code too.
    return re.search(r"error code 500 |too many 500 error|500 Server Error", str(error)) is not None


def _absolute(uri: str, folder: str) -> str:
    """Makes the path of a local store relative to the search file, so that it is the same for `tuner sync`."""
    prefix = "sqlite:///" if uri.startswith("sqlite:///") else ""
    if not prefix and (urlsplit(uri).scheme or uri.startswith("databricks")):
        return uri
    return prefix + os.path.join(folder, os.path.expanduser(uri.removeprefix(prefix)))


class _DeletedExperiment(Exception):
    """MLflow keeps a deleted experiment's name, and takes no runs under it."""


class MlflowTracker(TrialRunTracker):
    """Holds the trials that have changed until they are sent. After a restart, that is all of them again."""

    name = "MLflow"
    health_path = "/health"
    api_path = "/api/2.0/mlflow/experiments/get?experiment_id=0"
    settings: Mlflow

    def __init__(self, run: Run, settings: Any) -> None:
        super().__init__(run, Mlflow.model_validate(settings))
        uri = self.settings.uri
        self._uri = _absolute(uri, run.state.drivers[-1].folder) if uri else mlflow.get_tracking_uri()
        self._waiting: dict[int, TrialRun] = {}
        self._connection: _Connection | None = None  # dropped at any failure, after which the server is asked anew
        self._sent_search: tuple[str, dict[str, Any]] | None = None

    def read_script_runs(self, sizes: dict[str, int], open_since: float) -> list[ScriptRun]:
        return script_runs(self.run.store, sizes)

    def prepare(self, trial: TrialRun) -> None:
        self._waiting[trial.number] = trial

    def count_waiting(self) -> int:
        return len(self._waiting) or int(self._sent_search != self._search())

    def server(self) -> str | None:
        return self._uri.rstrip("/") if self._uri.startswith("http") else None

    def send(self, running: list[int]) -> Result:
        connection, self._connection = self._connection, None
        result = Result()
        try:
            connection = connection or _Connection(self._uri, self._experiment(), self.run)
            for number, trial in sorted(self._waiting.items()):
                try:
                    result.unchanged += not connection.send_trial(trial, result.skipped)
                    del self._waiting[number]
                except Exception as error:
                    if not _is_refusal(error) and not _is_server_error(error):
                        raise
                    result.is_server_error |= _is_server_error(error)
                    result.failure = f"trial {number}: {explain(error)}"
            if (search := self._search()) != self._sent_search:
                ending = self.journal.state.ending
                connection.send_search(*search, ended=ending.time if ending else None)
                self._sent_search = search
        except Exception as error:  # MLflow passes on the errors of whichever store it uses
            result.failure = explain(str(error) if isinstance(error, _DeletedExperiment) else error)
            result.is_reachable = isinstance(error, _DeletedExperiment) or _is_refusal(error)
            result.is_server_error = _is_server_error(error)
        if not result.failure:
            self._connection = connection
        return result

    def _experiment(self) -> str:
        return self.settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or self.run.name

    def _search(self) -> tuple[str, dict[str, Any]]:
        """Returns the status and the tags of the search's own run."""
        state = self.journal.state
        ending = state.ending
        status = "KILLED" if self.has_stopped else "RUNNING"
        tags: dict[str, Any] = {"metric": state.objective.metric}
        if ending:
            status = "KILLED" if self.journal.was_stopped else _SEARCH_STATUSES[ending.state]
            tags["reason"] = ending.reason
        if self.journal.winner is not None:
            tags |= {"best_trial": self.journal.winner, "best_score": state.trial(self.journal.winner).score}
        return status, tags


class _Connection:
    """Sends a search's runs, and knows what the server has of them for as long as nothing fails."""

    def __init__(self, uri: str, experiment: str, run: Run) -> None:
        self._client = mlflow.MlflowClient(uri)
        self._run = run
        found = self._client.get_experiment_by_name(experiment)
        if found and found.lifecycle_stage == "deleted":
            fix = "Restore it, or name another in tracking.mlflow.experiment"
            raise _DeletedExperiment(f"the experiment {experiment!r} is deleted. {fix}")
        self._experiment = found.experiment_id if found else self._client.create_experiment(experiment)
        self._runs: dict[str, MlflowRun] = {}  # as they were found or created, by `TRIAL_TAG`
        self._tags: dict[str, dict[str, str]] = {}  # this and the next two by run id
        self._params: dict[str, set[str]] = {}
        self._counts: dict[str, dict[str, int]] = {}
        # A run whose creation timed out may have arrived after a second one was made, and one whose creation failed may
        # lack its last tag. Either is empty.
        for held in sorted(self._search_runs(), key=lambda held: -len(held.data.tags)):
            key = held.data.tags.get(TRIAL_TAG)
            if not key or self._runs.setdefault(key, held) is not held:
                self._client.delete_run(held.info.run_id)
        self._parent = self._open(SEARCH, run.name, run.state.drivers[0].time, {})

    def send_search(self, status: str, tags: dict[str, Any], ended: float | None) -> None:
        """Updates the search's own run."""
        self._set_tags(self._parent, _texts(tags))
        self._set_status(self._parent, status, ended)

    def send_trial(self, trial: TrialRun, skipped: list[str]) -> bool:
        """Sends what the server lacks of a trial, and returns whether it lacked anything."""
        digest = hashlib.sha1(repr(_summary(trial)).encode()).hexdigest()
        held = self._open_trial(trial)
        run_id = held.info.run_id
        if self._tags[run_id].get(DIGEST_TAG) == digest:
            return False

        # A parameter cannot be changed, and MLflow would refuse all of them for one.
        config = _texts(flattened(trial.config))
        params = [Param(key, value) for key, value in config.items() if key not in self._params[run_id]]
        metrics = []
        counts = self._counts[run_id]
        series = {trial.current_name(name): points for name, points in trial.series.items()}
        for key, points in _with_valid_keys(series).items():
            if key not in counts:
                counts[key] = len(self._client.get_metric_history(run_id, key)) if key in held.data.metrics else 0
            for point in points[counts[key] :]:
                metrics.append(Metric(key, point.value, _milliseconds(point.time), int(point.step)))
            counts[key] = max(counts[key], len(points))
        if metrics or params:
            self._client.log_batch(run_id, metrics, params, synchronous=True)
        self._params[run_id] |= {param.key for param in params}

        if trial.state is not TrialState.RUNNING:
            self._send_files(run_id, trial, skipped)
        tags = _texts(trial.facts) | ({BEST_TAG: "true"} if trial.is_best else {})
        for key in (BEST_TAG, "score", "traceback"):  # which a trial loses to a new winner or a retry
            if key not in tags and key in self._tags[run_id]:
                del self._tags[run_id][key]
                self._client.delete_tag(run_id, key)
        self._set_status(held, _TRIAL_STATUSES.get(trial.state, "FINISHED"), trial.ended)
        self._set_tags(held, tags | {DIGEST_TAG: digest})
        return True

    def _search_runs(self) -> Iterator[MlflowRun]:
        """Yields the runs that the server has of this search."""
        condition = f"tags.`{SEARCH_TAG}` = '{_search_id(self._run)}'"
        token = None
        while True:
            page = self._client.search_runs([self._experiment], condition, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _open_trial(self, trial: TrialRun) -> MlflowRun:
        """Returns a trial's run, which is a new one if the trial has started again.

        MLflow shows and ranks a metric by its point with the highest step, and cannot take the earlier ones back.
        """
        key = str(trial.number)
        restarts = str(trial.restarts)
        if key in self._runs and self._runs[key].data.tags.get(RESTARTS_TAG, "0") != restarts:
            self._client.delete_run(self._runs.pop(key).info.run_id)
        tags = {"mlflow.parentRunId": self._parent.info.run_id, RESTARTS_TAG: restarts}
        return self._open(key, trial.name, trial.started, tags)

    def _open(self, key: str, name: str, started: float, tags: dict[str, str]) -> MlflowRun:
        """Returns a run, which is created if the server lacks it."""
        if key not in self._runs:
            tags = {SEARCH_TAG: _search_id(self._run), **tags, TRIAL_TAG: key}
            self._runs[key] = self._client.create_run(self._experiment, _milliseconds(started), tags, name)
        held = self._runs[key]
        self._tags.setdefault(held.info.run_id, dict(held.data.tags))
        self._params.setdefault(held.info.run_id, set(held.data.params))
        self._counts.setdefault(held.info.run_id, {})
        return held

    def _set_tags(self, held: MlflowRun, tags: dict[str, str]) -> None:
        known = self._tags[held.info.run_id]
        if changed := [RunTag(key, value) for key, value in tags.items() if known.get(key) != value]:
            self._client.log_batch(held.info.run_id, tags=changed, synchronous=True)
        known |= tags

    def _set_status(self, held: MlflowRun, status: str, ended: float | None) -> None:
        if status == "RUNNING":
            self._client.update_run(held.info.run_id, status)
        else:
            self._client.set_terminated(held.info.run_id, status, _milliseconds(ended) if ended else None)

    def _send_files(self, run_id: str, trial: TrialRun, skipped: list[str]) -> None:
        """Uploads a trial's files. A file that comes again replaces itself."""
        files = dict(trial.files)
        for points in trial.media.values():
            files |= {point.value.path.split("/", 2)[-1]: point.value.path for point in points}
        for name, path in files.items():
            if self._run.store.size(path) is None:
                continue
            try:
                with file_to_send(self._run.store, path) as file:
                    self._client.log_artifact(run_id, str(file), posixpath.dirname(name) or None)
            except Exception as error:
                if not _is_refused_for_good(error):
                    raise
                skipped.append(f"{name!r} of trial {trial.number} ({explain(error)})")


def _is_refused_for_good(error: Exception) -> bool:
    """Returns whether an upload failed for its size, or since this machine cannot reach the store of artifacts."""
    response = getattr(error, "response", None)
    is_too_large = getattr(response, "status_code", None) == HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    return is_too_large or _is_refusal(error) or isinstance(error, PermissionError | ImportError)


def _search_id(run: Run) -> str:
    return re.sub(r"\W", "_", run.id)


def _summary(trial: TrialRun) -> list[Any]:
    """Returns what changes whenever a trial has news. Its series only grow, so their lengths will do."""
    lengths = {name: len(points) for name, points in (trial.series | trial.media).items()}
    return [trial.is_best, trial.config, trial.facts, sorted(trial.files), sorted(lengths.items())]
