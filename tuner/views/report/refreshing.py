"""The driver's side of keeping the report fresh."""

from __future__ import annotations

from contextlib import suppress

from tuner.errors import StorageError
from tuner.storage.store import LocalStore, Store
from tuner.views.report import REPORT
from tuner.views.trackers.helper_process import start_helper, stop_helper


class ReportRefresher:
    """Starts a process that rewrites the run's report as the search goes on.

    Args:
        store: The run's folder.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._process = start_helper("tuner.views.report.refresher", store)

    def close(self) -> None:
        """Ends the process, so that it cannot overwrite the last report. It may be called again."""
        stop_helper(self._process)
        if isinstance(self._store, LocalStore):
            with suppress(OSError, StorageError):
                self._store.delete(f"{REPORT}.{self._process.pid}.part")
