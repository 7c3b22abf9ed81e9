"""Keeps Comet up to date with a run."""

from __future__ import annotations

from typing import Any

from tuner.record.run import Run
from tuner.record.trials import TrialRecord
from tuner.spec.settings.blocks import Comet
from tuner.views.model.trials import TrialDetails
from tuner.views.trackers.comet.archive_files import FOLDER, count_unsent
from tuner.views.trackers.comet.archives import CometArchives
from tuner.views.trackers.comet.sdk import api_key, server_address
from tuner.views.trackers.comet.uploader import Uploader
from tuner.views.trackers.journal import Batch
from tuner.views.trackers.sending import Result, SendingTracker


def _is_over(trial: TrialRecord) -> bool:
    """Returns whether nothing more is expected of the trial."""
    if not trial.state.is_finished:
        return False
    if trial.origin.loop.get("final") != "all":
        return True
    return all(repeat.final for repeat in trial.repeats if repeat.weights)


class CometTracker(SendingTracker):
    """Writes each batch to an offline archive, and sends the archives to Comet."""

    name = "Comet"
    unit = "archive"
    folder = FOLDER
    health_path = "/isAlive/ver"
    api_path = health_path
    settings: Comet

    def __init__(self, run: Run, settings: Any) -> None:
        super().__init__(run, Comet.model_validate(settings))
        self._archives = CometArchives(run, self.journal, self.settings)
        self._uploader = Uploader(run.store, self.settings)
        self.delivered = self._archives.resume()

    def is_offline(self) -> bool:
        return self.settings.offline

    def missing_key(self) -> str | None:
        return None if api_key() else "Comet has no API key (set COMET_API_KEY, or run `comet login`)"

    def due(self, batches: list[Batch]) -> list[Batch]:
        """While Comet listens, it hears of running trials too.

        Otherwise a trial waits for its end, and so has one archive. The leader's may yet have to hold the search's end.
        """
        if self.is_reachable and self._is_time_to_send:
            return batches
        state = self.journal.state
        leader = state.winner()
        return [batch for batch in batches if (trial := state.trial(batch.trial)) is not leader and _is_over(trial)]

    def deliver(self, trial: TrialDetails, batch: Batch) -> None:
        self._archives.write(trial, batch)

    def count_waiting(self) -> int:
        return count_unsent(self.run.store)

    def server(self) -> str:
        return server_address()

    def send(self, running: list[int]) -> Result:
        return self._uploader.send(running)

    def close(self) -> None:
        self._uploader.close()
