"""All that the server can be asked about the runs in one place. It knows nothing of HTTP."""

from __future__ import annotations

import io
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from tuner.core.files import MARKER, trial_folder
from tuner.errors import InputError
from tuner.record.ledger.segments import EVENTS
from tuner.record.requests import FOLDER as REQUESTS
from tuner.record.run import Run, is_run
from tuner.storage.store import LocalStore, Store
from tuner.views.model.formats import write_csv
from tuner.views.model.logs import LogChunk, read_log
from tuner.views.model.run import RunView
from tuner.views.model.runs import RunList, folder_name
from tuner.views.model.trials import TrialTable
from tuner.views.web.comparison_parts import comparison_parts, row_part
from tuner.views.web.curves import TrainingLog
from tuner.views.web.feed import Feed, Parts
from tuner.views.web.run_parts import analysis_parts, run_parts
from tuner.views.web.trial_parts import figure_parts, is_inside, trial_parts

REST_FACTOR = 10  # so that a feed takes little of a core that the search needs, or of an object store's requests
ANALYSIS_REST_FACTOR = 50  # it fits a model, and a few more trials change little
KEPT_FEEDS = 32
EVERY_TRIAL = -1  # as a mask, it has every bit set


@dataclass
class _KeptFeed:
    feed: Feed = field(default_factory=Feed)
    stamp: object = None  # of its runs, when it was built
    rests_until: float = 0.0
    live_runs: list[Run] = field(default_factory=list)  # when it was built

    def is_due(self) -> bool:
        """Returns whether it has rested, or another feed has found that its search has ended."""
        return time.monotonic() >= self.rests_until or not all(run.is_live for run in self.live_runs)


class Site:
    """Gives the feed of each page. Any thread may call it.

    A run is only ever found by its name among the served ones, so no request can name a path.

    Args:
        location: A folder or a URI that holds runs, or one run.
    """

    def __init__(self, location: str) -> None:
        self._list = RunList.near(location)
        self._stores = self._list.stores()
        self._lock = threading.Lock()  # a run's state must not change while it is read
        self._kept: Callable[..., _KeptFeed] = lru_cache(KEPT_FEEDS)(lambda *key: _KeptFeed())
        self._training_log: Callable[[Run], TrainingLog] = lru_cache(2)(lambda run: TrainingLog(run.store))
        self.location = str(self._list.store)
        self.only_run = folder_name(self._list.store) if is_run(self._list.store) else None

    def store(self, name: str) -> Store:
        """Returns the folder of a served run."""
        if name not in self._stores:
            self._stores = self._list.stores()
        if name not in self._stores:
            raise InputError(f"{self.location}: there is no run named {name!r} here.")
        self._check_inside(self._stores[name])
        return self._stores[name]

    def _check_inside(self, store: Store) -> None:
        """Refuses a run whose folder, record or requests lie outside the served folder."""
        if not isinstance(store, LocalStore):
            return
        for path in (store.root, *(store.root / name for name in (MARKER, EVENTS, REQUESTS))):
            if not is_inside(self._list.store, str(path)):
                raise InputError(
                    f"{path}: this is a link that leads out of the served folder, so the run is not shown. "
                    f"Give `tuner ui` a folder that holds {path.resolve()}."
                )

    def runs(self, cursor: str = "") -> str:
        """Returns the feed of the list of runs."""
        return self._feed(
            "runs",
            [],
            cursor,
            lambda: {f"run/{row.name}": row_part(row) for row in self._list.rows(self._check_inside)},
        )

    def run(self, name: str, cursor: str = "") -> str:
        """Returns the feed of a run's summary and trials."""
        return self._feed("run", [name], cursor, lambda run: run_parts(RunView(run)))

    def analysis(self, name: str, cursor: str = "") -> str:
        """Returns the feed of a run's importance and advice."""
        return self._feed("analysis", [name], cursor, lambda run: analysis_parts(RunView(run)), ANALYSIS_REST_FACTOR)

    def trial(self, name: str, number: int, cursor: str = "") -> str:
        """Returns the feed of a trial's page."""

        def parts(run: Run) -> Parts:
            trial = run.trial(number)
            logged = self._training_log(run).of(trial)
            return trial_parts(RunView(run), trial, logged) | figure_parts(run, trial, logged)

        return self._feed(f"trial {number}", [name], cursor, parts)

    def comparison(self, names: Sequence[str], cursor: str = "") -> str:
        """Returns the feed of a comparison."""
        if len(names) < 2:
            raise InputError("A comparison needs at least two runs. Pick them in the list of runs.")
        return self._feed("comparison", names, cursor, lambda *runs: comparison_parts(runs))

    def log(self, name: str, number: int, offset: int) -> LogChunk:
        """Returns a trial's log from an offset on."""
        store = self.store(name)
        if not is_inside(store, f"{trial_folder(number)}/output.log"):
            raise InputError(f"{store}: the log of trial {number} is a link that leads out of the run.")
        return read_log(store, number, offset)

    def csv(self, name: str, mask: int = EVERY_TRIAL) -> str:
        """Returns what `tuner status --csv` prints, of the trials whose bits are set in `mask`."""
        text = io.StringIO()
        with self._lock:
            table = TrialTable(self._list.open(self.store(name)).state)
            write_csv(table, text, lambda number: bool(mask >> number & 1))
        return text.getvalue()

    def _feed(
        self, page: str, names: Sequence[str], cursor: str, build: Callable[..., Parts], rest_factor: int = REST_FACTOR
    ) -> str:
        """Returns what is new in a feed. The longer it took to build, the longer it rests before it is built again."""
        with self._lock:
            kept = self._kept(page, *names)
            if kept.is_due():
                started = time.monotonic()
                runs = [self._list.open(self.store(name)) for name in names]
                stamp = [(run.id, run.phase, run.reader.count) for run in runs]
                live_runs = [run for run in runs if run.is_live]
                # The ledger does not tell of a new run in the list, nor of a live run's clock and training metrics.
                if stamp != kept.stamp or not runs or live_runs:
                    kept.feed.update(build(*runs))
                if kept.stamp is not None:  # the first time also pays for imports, and for reading whole runs
                    kept.rests_until = time.monotonic() + rest_factor * (time.monotonic() - started)
                kept.stamp = stamp
                kept.live_runs = live_runs
            return kept.feed.since(cursor)
