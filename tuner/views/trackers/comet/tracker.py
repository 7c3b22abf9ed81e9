"""Keeps Comet up to date with a run: beside the search as it goes, or afterwards with `tuner sync`."""

from __future__ import annotations

import logging
import time
from contextlib import closing
from typing import Any

from tuner.core.states import TrialState
from tuner.errors import InputError, SearchFailed
from tuner.record.run import Run
from tuner.record.text import MAX_LISTED, counted
from tuner.views.trackers.comet.archive_files import FOLDER, count_unsent
from tuner.views.trackers.comet.archives import CometArchives
from tuner.views.trackers.comet.sdk import api_key
from tuner.views.trackers.comet.uploader import Uploader
from tuner.views.trackers.journal import Batch

logger = logging.getLogger(__name__)

SEND_SECONDS = 10
RETRY_SECONDS = 60
NO_KEY = "Comet has no API key (set COMET_API_KEY, or run `comet login`)"


def _skipped_lines(assets: list[str]) -> list[str]:
    lines = [f"Comet refuses {asset}, so that is skipped." for asset in assets[:MAX_LISTED]]
    if len(assets) > MAX_LISTED:
        lines.append("Comet refuses further assets, which are skipped too. The run's folder has them all.")
    return lines


class CometTracker(CometArchives):
    """Sends a running search's archives to Comet, or keeps them while that is not possible."""

    def __init__(self, run: Run, settings: Any) -> None:
        super().__init__(run, settings)
        self._uploader = Uploader(run.store, self.settings)
        self._may_send = not self.settings.offline and bool(api_key())
        self._is_reachable = self._may_send
        self._has_warned = False
        self._skipped: list[str] = []
        self._running: list[int] = []  # as Comet last heard
        self._send_at = 0.0
        if not self._may_send and not self.settings.offline:
            self._warn_once(NO_KEY)

    def due(self, batches: list[Batch]) -> list[Batch]:
        """While Comet listens, it hears of running trials too."""
        if self._is_reachable and time.monotonic() > self._send_at:
            return batches
        return super().due(batches)

    def catch_up(self, *, is_last: bool) -> None:
        is_time_to_send = is_last or time.monotonic() > self._send_at
        super().catch_up(is_last=is_last)
        if self._may_send and is_time_to_send:
            self._send(is_last=is_last)

    def _send(self, *, is_last: bool) -> None:
        running = []
        if not is_last:
            running = [trial.number for trial in self.journal.state.all_trials() if trial.state is TrialState.RUNNING]
        if self._is_reachable and running == self._running and not count_unsent(self._store):
            return
        result = self._uploader.send(running)
        self._running = running
        self._is_reachable = result.is_reachable
        self._send_at = time.monotonic() + (RETRY_SECONDS if result.failure else SEND_SECONDS)

        told = len(_skipped_lines(self._skipped))
        self._skipped += result.skipped
        for line in _skipped_lines(self._skipped)[told:]:
            logger.warning(line)
        if not result.is_reachable:
            self._warn_once(f"Comet cannot be reached ({result.failure})")
        elif result.failure and is_last:
            logger.warning("Comet lacks some of this run (%s). `tuner sync` sends the rest.", result.failure)

    def _warn_once(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            folder = self._store.address(FOLDER)
            logger.warning("%s, so it works offline, in %s. `tuner sync` sends that later.", why, folder)


def sync_run(run: Run) -> str:
    """Sends Comet whatever it lacks of a run that has stopped, and returns what to tell the user.

    Raises:
        SearchFailed: If something is still to be sent afterwards.
    """
    written = None
    if run.state.drivers:
        written = run.state.drivers[-1].settings["tracking"]["comet"]
    if run.is_live and written:
        raise InputError(
            f"{run.store}: this search is running, and keeps Comet up to date itself. Sync it once it has stopped."
        )
    archives = CometArchives(run, written or {})
    archives.catch_up(is_last=True)

    waiting = count_unsent(run.store)
    if not waiting:
        return "Comet has all of this run already."
    if not api_key():
        return f"{NO_KEY}, so nothing was sent. Waiting in {run.store.address(FOLDER)}: {counted(waiting, 'archive')}."
    with closing(Uploader(run.store, archives.settings)) as uploader:
        result = uploader.send()
    skipped = _skipped_lines(result.skipped)
    if result.failure:
        lacking = counted(count_unsent(run.store), "archive")
        failure = f"Comet lacks {lacking} of this run: {result.failure}. Run `tuner sync` again later."
        raise SearchFailed("\n".join([failure, *skipped]))
    return "\n".join([f"Sent {counted(waiting, 'archive')} to Comet.", *skipped])
