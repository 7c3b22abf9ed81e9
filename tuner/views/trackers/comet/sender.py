"""Sends archives to live experiments. This is the only module that uses the private API of Comet's SDK.

The SDK's own sender marks an experiment as offline and ended after each archive, and logs its failures instead of
raising them. Its online experiments cannot take an event's own time, and only one can be open in a process.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

from comet_ml.exceptions import CometRestApiException, ExperimentAlreadyUploaded
from comet_ml.offline import OfflineSender

from tuner.views.trackers.comet.archive_files import BEST_TAG, Message

# The experiment lacks the metric, or the key may not read it. Either must not keep the points back for good.
_NOTHING_TO_READ = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class ArchiveSender(OfflineSender):
    """Sends one unpacked archive, and notes what did not arrive.

    Args:
        folder: The archive's files.
        key: Comet's API key.
        project: The search file's project, which goes before Comet's own setting.
        workspace: The search file's workspace, likewise.

    Attributes:
        errors: Why metrics, parameters or other values were not taken.
        is_in_doubt: Whether the server may have some of the archive's points already, and so has to be asked.
        has_sent_metrics: Whether every metric arrived.
        asset_errors: Why each asset that was not taken was not, by its file's name in the archive.
    """

    def __init__(self, folder: Path, key: str, project: str | None, workspace: str | None) -> None:
        super().__init__(
            api_key=key,
            offline_dir=str(folder),
            display_level="debug",
            override_project_name=project,
            override_workspace=workspace,
            wait_for_finish_sleep_interval=1,
        )
        self.errors: list[Exception] = []
        self.is_in_doubt = False
        self.has_sent_metrics = True
        self.asset_errors: dict[str, Exception] = {}

    def open_experiment(self) -> Any:
        """Creates the experiment or joins it, and returns the server's handshake."""
        project, _ = self.get_creation_project_name()
        workspace, _ = self.get_creation_workspace()
        try:
            return self.connection.add_run(project, workspace, offline=False)
        except ExperimentAlreadyUploaded:
            self.is_in_doubt = True  # whoever sent to it last may have been killed in the middle of this archive
            return self.connection.get_run(self.experiment_id)

    def send_to(self, handshake: Any) -> None:
        """Sends every message to the experiment, and waits for the assets."""
        self.connection.run_id = handshake.run_id
        self.connection.project_id = handshake.project_id
        self._post_handshake(handshake)
        self._watch_uploads()
        self._send_messages()
        self.file_upload_manager.close()
        self.file_upload_manager.join()

    def set_times(self, start: int | None, end: int | None) -> None:
        """Sets when the experiment started or ended, in milliseconds. None leaves a time as it is."""
        client: Any = self.rest_api_client
        client.set_experiment_start_end(self.experiment_id, start, end)

    def untag(self, experiment_key: str) -> None:
        """Takes the winner's tag from another experiment."""
        client: Any = self.rest_api_client
        try:
            client.delete_experiment_tags(experiment_key, [BEST_TAG])
        except CometRestApiException as error:
            # Comet may not have that experiment yet, or no longer.
            if error.response.status_code not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
                self.errors.append(error)
        except Exception as error:
            self.errors.append(error)

    def notify(self, note: dict[str, Any]) -> None:
        """Sends a notification that links to the experiment."""
        link = self._get_experiment_url()
        self.connection.send_notification(note["title"], note["status"], note["name"], link, note["data"], None)

    def has_sent(self, message: Message) -> bool:
        """Returns whether a message is known to have arrived."""
        if message["type"] == "file_upload":
            return Path(message["payload"]["file_path"]).name not in self.asset_errors
        if message["payload"].get("metric"):
            return self.has_sent_metrics
        return not self.errors

    def _watch_uploads(self) -> None:
        manager: Any = self.file_upload_manager
        upload = manager.upload_file_thread

        def watched_upload(options: Any) -> None:
            name = Path(options.file_path).name
            options.on_failed_asset_upload = lambda error: self.asset_errors.setdefault(name, error)
            options.max_retries = 1  # a later round tries again, so that other trials need not wait
            upload(options=options)

        manager.upload_file_thread = watched_upload

    def _send_sampled_metrics_batch(self, samples: list[dict[str, Any]]) -> None:
        if self.is_in_doubt and samples:
            try:
                samples = self._not_on_the_server(samples)
            except Exception as error:
                self.errors.append(error)
                self.has_sent_metrics = False
                return
            self.is_in_doubt = False
        # A batch that the SDK repeated by itself could arrive twice.
        client: Any = self.connection._low_level_http_client
        retrying, client.retry_session = client.retry_session, client.session
        try:
            super()._send_sampled_metrics_batch(samples)
        finally:
            client.retry_session = retrying

    def _not_on_the_server(self, samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the points that the experiment lacks. A point is known by its name, its step and its time."""
        client: Any = self.rest_api_client
        held: Counter[tuple[str, int, int]] = Counter()
        for name in {sample["metric"]["metricName"] for sample in samples}:
            try:
                points = client.get_experiment_metric(self.experiment_id, name)["metrics"]
            except CometRestApiException as error:
                if error.response.status_code not in _NOTHING_TO_READ:
                    raise
            else:
                held.update((name, point["step"], point["timestamp"]) for point in points)
        lacking = []
        for sample in samples:
            point = (sample["metric"]["metricName"], sample["metric"]["step"], sample["local_timestamp"])
            held[point] -= 1
            if held[point] < 0:
                lacking.append(sample)
        return lacking

    def _process_rest_api_send(
        self, sender: Callable[..., object], rest_fail_prompt: str, general_fail_prompt: str, **kwargs: Any
    ) -> None:
        try:
            sender(**kwargs)
        except Exception as error:
            self.errors.append(error)
            if sender == self.connection.log_metrics_batch:
                self.has_sent_metrics = False
