"""The runs in a folder or at a URI, each as one row."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from tuner.core.files import MARKER
from tuner.core.states import Cause, SearchState
from tuner.errors import TunerError
from tuner.record.ledger.segments import EVENTS
from tuner.record.retention.script_files import stored_bytes
from tuner.record.run import Run, is_run
from tuner.storage.lock import LOCK, is_locked
from tuner.storage.store import LocalStore, Store, open_store
from tuner.storage.uris import joined
from tuner.views.model.outcome import gain_over_baseline
from tuner.views.model.time_left import forecast_now

logger = logging.getLogger(__name__)

DAMAGED = "damaged"  # the state of a run that cannot be read
STOPPED = "stopped"


def shown_state(state: str, reason: str | None) -> str:
    """Returns a search's state for people. One that `tuner stop` has ended is recorded as completed."""
    return STOPPED if state == SearchState.COMPLETED and Cause.STEERED in (reason or "") else state


@dataclass(frozen=True)
class RunRow:
    """What a list shows of a run."""

    name: str  # of its folder, since a copy of a run has the same name inside
    location: str  # without secrets
    state: str  # a `SearchState`, or `damaged`
    reason: str | None = None  # why it ended, or why it cannot be read
    metric: str | None = None
    mode: str | None = None
    winner: int | None = None
    score: float | None = None  # the winner's
    gain: float | None = None  # the score less the baseline's, so a gain is negative where less is better
    trials: int = 0
    progress: float | None = None  # the share of the search that is done
    seconds: float = 0.0  # of searching
    seconds_left: float | None = None  # only a running search has any
    bytes: int = 0
    updated: float | None = None  # the time of its last event, in seconds since 1970
    damage: list[str] = field(default_factory=list)  # what could not be read of a run that opens


def folder_name(store: Store) -> str:
    """Returns the last part of a store's folder or URI."""
    if isinstance(store, LocalStore):
        return store.root.name
    return str(store).partition("?")[0].rstrip("/").rpartition("/")[2]


def run_row(run: Run, size: int | None = None) -> RunRow:
    """Returns the row of an open run. Its size is measured unless it is given."""
    state = run.state
    winner = state.winner()
    ahead = forecast_now(run)
    reason = state.ending.reason if state.ending else None
    return RunRow(
        name=folder_name(run.store),
        location=str(run.store),
        state=str(run.phase),
        reason=reason,
        metric=state.objective.metric if state.drivers else None,
        mode=state.objective.mode if state.drivers else None,
        winner=winner.number if winner else None,
        score=winner.score if winner else None,
        gain=gain_over_baseline(state),
        trials=len(state.trials),
        progress=None if shown_state(run.phase, reason) == STOPPED else ahead.progress,
        seconds=state.seconds,
        seconds_left=ahead.seconds_left,
        bytes=stored_bytes(run.store) if size is None else size,
        updated=run.updated,
        damage=run.damage,
    )


def _is_or_was_a_run(store: Store) -> bool:
    """Returns whether a folder has any part of a run. One that may not be read is taken for one."""
    try:
        return is_run(store) or store.size(LOCK) is not None or bool(store.sizes(EVENTS))
    except PermissionError:
        return True


def default_folder() -> str:
    """Returns ./runs, unless there is no such storage and the working directory is or holds runs."""
    has_storage = os.path.isdir("runs") and not is_run(open_store("runs"))
    return "." if not has_storage and RunList(".").stores() else "runs"


class RunList:
    """Finds the runs in a folder, and keeps them open, so that asking again reads only what is new.

    Args:
        location: A folder or a URI that holds runs, or one run.

    Example:
        >>> [(row.name, row.score) for row in RunList("runs").rows()]
        [('digits', 0.98), ('digits-wide', 0.97)]
    """

    def __init__(self, location: str) -> None:
        self.store = open_store(location)
        self._runs: dict[str, tuple[bytes, Run]] = {}  # each with its marker, which a new run of the name changes
        self._sizes: dict[str, tuple[float | None, int]] = {}  # each with the time of the run's last event

    @classmethod
    def near(cls, location: str) -> RunList:
        """Returns the list of a folder or, for a project's folder, of the default storage inside it."""
        runs = cls(location)
        inner = cls(joined(location, "runs"))
        return inner if not runs.stores() and inner.stores() else runs

    def stores(self) -> dict[str, Store]:
        """Returns the folder of each run by its name, whether or not it can be read."""
        if is_run(self.store):
            return {folder_name(self.store): self.store}
        stores = {name: open_store(joined(self.store.location, name)) for name in sorted(self.store.folders())}
        return {name: store for name, store in stores.items() if _is_or_was_a_run(store)}

    def open(self, store: Store) -> Run:
        """Returns the run in one of `stores`, up to date. It is the same object for as long as it is the same run."""
        marker = store.read(MARKER) if is_run(store) else b""
        known_marker, run = self._runs.pop(store.location, (None, None))
        if run is None or known_marker != marker:
            run = Run(store)
        else:
            run.refresh()
        self._runs[store.location] = marker, run
        return run

    def rows(self, check: Callable[[Store], None] = lambda store: None) -> list[RunRow]:
        """Returns a row for each run, with the latest first. If `check` raises for a run, its row has only that."""
        rows = [self._row(name, store, check) for name, store in self.stores().items()]
        return sorted(rows, key=lambda row: -(row.updated or 0))

    def _row(self, name: str, store: Store, check: Callable[[Store], None]) -> RunRow:
        size = 0
        try:
            check(store)
            if not is_run(store) and is_locked(store):
                return RunRow(name, str(store), str(SearchState.RUNNING), "it is starting")
            if store.location not in self._runs:
                size = stored_bytes(store)
            run = self.open(store)
            if not (run.is_live or run.state.drivers or run.state.trials):
                why = run.damage[0] if run.damage else f"{store}: its ledger is empty, or has no whole line."
                return RunRow(name, str(store), DAMAGED, f"No search is on record. {why}", bytes=stored_bytes(store))
            updated, known_size = self._sizes.get(store.location, (None, 0))
            if not size:
                size = known_size if updated == run.updated else stored_bytes(store)
            self._sizes[store.location] = run.updated, size
            return run_row(run, size)
        except (TunerError, OSError) as error:
            cause = str(error)
        except Exception as error:  # a ledger that was edited may hold anything, and the other runs are still listed
            logger.debug("%s cannot be read:", store, exc_info=True)
            cause = f"{store}: the ledger cannot be read ({type(error).__name__}: {error})"
        return RunRow(name, str(store), DAMAGED, cause, bytes=size)
