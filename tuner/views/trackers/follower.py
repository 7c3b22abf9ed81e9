"""The one helper process beside the driver. It follows the record, and keeps the report and the trackers up to date.

`Follower` is the driver's end of it, and `main` is the process. That imports the rest of tuner only once it has work,
so a short search without trackers pays for no more than an idle Python.
"""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from tuner.core.states import SearchState
from tuner.views.report import REPORT
from tuner.views.trackers.helper_process import start_helper, stop_helper

if TYPE_CHECKING:
    from tuner.record.run import Run

logger = logging.getLogger("tuner.views.trackers.follower")  # `__name__` is `__main__` in the process


class KnownTracker(NamedTuple):
    """Where a subclass of `Tracker` is, and what users are told of it."""

    name: str
    path: str
    if_unfinished: str | None = None  # the warning for when the driver cannot wait for it any longer


# By their keys under `tracking`.
TRACKERS = {
    "tensorboard": KnownTracker("TensorBoard", "tuner.views.trackers.tensorboard_files:TensorBoardFiles"),
    "comet": KnownTracker(
        "Comet",
        "tuner.views.trackers.comet.tracker:CometTracker",
        "Comet does not have all of this run yet. `tuner sync` sends the rest.",
    ),
}
# How long the driver waits for the trackers, by how the search ended.
FINISH_SECONDS = {SearchState.COMPLETED: 90, SearchState.FAILED: 30, SearchState.INTERRUPTED: 5}
POLL_SECONDS = 2.5  # between a tracker's rounds
REPORT_SECONDS = 2 * POLL_SECONDS  # at least, before the first report and between two
REMOTE_SLOWDOWN = 12  # of both on an object store, where a round takes requests and the page is 5 MB
MAX_REPORT_SHARE = 0.03  # of one core


class Follower:
    """Starts the process, and passes its warnings on.

    Args:
        run: The run, in which the present driver is on record.
        warn: Shows a warning. It is called from another thread.
    """

    def __init__(self, run: Run, warn: Callable[[str], None]) -> None:
        tracking = run.state.drivers[-1].settings["tracking"]
        self._run = run
        self._warn = warn
        self._keys = [key for key in TRACKERS if tracking[key]]
        self._process = start_helper(__name__, run.store, *self._keys)
        self._relay = threading.Thread(target=self._relay_warnings, daemon=True)
        self._relay.start()

    def finish(self) -> None:
        """Lets the trackers catch up with a search that has ended, and then closes."""
        try:
            if self._keys:
                with suppress(BrokenPipeError):
                    print("finish", file=self._process.stdin, flush=True)
                self._process.wait(FINISH_SECONDS[self._run.phase])
        except subprocess.TimeoutExpired:
            for warning in filter(None, (TRACKERS[key].if_unfinished for key in self._keys)):
                self._warn(warning)
        finally:
            self.close()

    def close(self) -> None:
        """Ends the process, so that it cannot overwrite the driver's last report. It may be called again."""
        from tuner.errors import StorageError
        from tuner.storage.store import LocalStore

        self._process.kill()
        self._relay.join(1)
        stop_helper(self._process)
        if isinstance(self._run.store, LocalStore):
            with suppress(OSError, StorageError):
                self._run.store.delete(f"{REPORT}.{self._process.pid}.part")

    def _relay_warnings(self) -> None:
        for line in self._process.stdout or ():
            self._warn(line.strip())


class _Driver:
    """What the process knows of the driver."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.has_finished = threading.Event()
        self.is_gone = threading.Event()


def _open_run(location: str) -> tuple[Run, float]:
    """Returns the run, and the factor by which its store slows the rounds down."""
    from tuner.record.run import Run
    from tuner.storage.lock import follow_lease
    from tuner.storage.store import LocalStore

    run = Run(location)
    follow_lease(run.store)
    return run, 1 if isinstance(run.store, LocalStore) else REMOTE_SLOWDOWN


def _feed_tracker(key: str, run: Run, poll_seconds: float, driver: _Driver) -> None:
    from tuner.record.text import one_line

    known = TRACKERS[key]
    tracker = None
    has_failed = False
    while not driver.is_gone.is_set():
        is_last = driver.has_finished.is_set()
        try:
            tracker = tracker or resolve_name(known.path)(run, run.state.drivers[-1].settings["tracking"][key])
            tracker.catch_up(is_last=is_last)
        except Exception as error:  # the record has it all, so the next round can try again
            if not has_failed:
                cause = f"{type(error).__name__}: {one_line(error, 400)}"
                logger.warning("%s could not be updated: %s", known.name, cause)
            has_failed = True
        if is_last:
            return
        driver.has_finished.wait(poll_seconds)


def _refresh_report(driver: _Driver) -> None:
    if driver.is_gone.wait(REPORT_SECONDS):
        return
    os.nice(19)  # on Linux, of this thread alone
    run, slowdown = _open_run(driver.location)
    drivers = len(run.state.drivers)
    shown = None
    while True:
        started = time.thread_time()
        is_last = driver.is_gone.is_set()
        with suppress(Exception):  # the next round tries again, and the driver warns if its own report fails too
            from tuner.views.report.render import write_report

            run.refresh()
            if len(run.state.drivers) > drivers:
                return  # another driver has taken over, with a follower of its own
            if shown != (run.reader.count, run.phase):
                write_report(run)
                shown = (run.reader.count, run.phase)
        if is_last:
            return  # the driver was killed, and the page now says so and no longer reloads
        if driver.is_gone.wait(max(REPORT_SECONDS * slowdown, (time.thread_time() - started) / MAX_REPORT_SHARE)):
            time.sleep(0.2)  # a dying process closes its pipes and its lock in no fixed order


def _exit_after(threads: list[threading.Thread]) -> NoReturn:
    for thread in threads:
        thread.join()
    os._exit(0)


def _started(target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments)
    thread.start()
    return thread


def main() -> None:
    """Follows the run whose location is on standard input. The arguments are the keys of its trackers."""
    os.nice(10)
    os.environ["OMP_NUM_THREADS"] = "1"
    logging.getLogger("tuner").addHandler(logging.StreamHandler(sys.stdout))  # the driver shows each line
    driver = _Driver(sys.stdin.readline().rstrip("\n"))
    trackers = []
    if keys := sys.argv[1:]:
        run, slowdown = _open_run(driver.location)
        # Each has a thread of its own, so that a stalled one holds no other up.
        trackers = [_started(_feed_tracker, key, run, POLL_SECONDS * slowdown, driver) for key in keys]
    report = _started(_refresh_report, driver)
    for _ in sys.stdin:
        driver.has_finished.set()
        _started(_exit_after, trackers)
    driver.is_gone.set()
    _exit_after([report])


if __name__ == "__main__":
    main()
