"""The one helper process beside the driver. It follows the record, and keeps the report and the trackers up to date.

`Follower` is the driver's end of it, and `main` is the process. That imports the rest of tuner only once it has work,
so a short search without trackers pays for no more than an idle Python.
"""

from __future__ import annotations

import glob
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tuner.core.states import SearchState
from tuner.views.report import REPORT
from tuner.views.trackers.helper_process import kill_helper, start_helper, stop_helper

if TYPE_CHECKING:
    from tuner.record.run import Run
    from tuner.views.trackers.base import Tracker

MODULE = "tuner.views.trackers.follower"  # `__name__` is `__main__` in the process
logger = logging.getLogger(MODULE)


class KnownTracker(NamedTuple):
    """Where a subclass of `Tracker` is, and what users are told of it."""

    name: str
    path: str
    has_server: bool = False  # then it is a `SendingTracker`, and `tuner sync` can finish its work


# By their keys under `tracking`.
TRACKERS = {
    "tensorboard": KnownTracker("TensorBoard", "tuner.views.trackers.tensorboard_files:TensorBoardFiles"),
    "comet": KnownTracker("Comet", "tuner.views.trackers.comet.tracker:CometTracker", has_server=True),
    "wandb": KnownTracker("W&B", "tuner.views.trackers.wandb.tracker:WandbTracker", has_server=True),
    "mlflow": KnownTracker("MLflow", "tuner.views.trackers.mlflow.tracker:MlflowTracker", has_server=True),
}
# How long the driver waits for the trackers, by how the search ended.
FINISH_SECONDS = {SearchState.COMPLETED: 60, SearchState.FAILED: 30, SearchState.INTERRUPTED: 5}
CAUGHT_UP = "caught up: "  # and a tracker's key. Any other line of the process is a warning
POLL_SECONDS = 2.5  # between a tracker's rounds
REPORT_SECONDS = 2 * POLL_SECONDS  # at least, before the first report and between two
REMOTE_SLOWDOWN = 12  # of both on an object store, where a round takes requests and the page is 5 MB
HANG_CHECK_SECONDS = 1.0  # between two looks at whether a server still answers, once the search has ended
ORPHAN_SECONDS = 4.0  # by then, the processes of a killed driver's trials have been ended
MAX_REPORT_SHARE = 0.03  # of one core


class _Orders(NamedTuple):
    """What the process is told as it starts."""

    trackers: dict[str, Any]  # their settings, by their keys
    secrets: list[Any]  # for taking them out of what scripts have logged or written
    is_successor: bool = False  # of a follower that has outlived its driver


class Follower:
    """Starts the process, starts it again if it is killed, and passes its warnings on.

    Args:
        run: The run, in which the present driver is on record.
        tracking: The search file's `tracking`. The record has it too, but without the password that a URI may hold.
        warn: Shows a warning. It is called from another thread.
    """

    def __init__(self, run: Run, tracking: dict[str, Any], warn: Callable[[str], None]) -> None:
        self._run = run
        self._warn = warn
        self._trackers = {key: tracking[key] for key in TRACKERS if tracking[key]}
        self._behind = set(self._trackers)
        self._environment = dict(os.environ)  # with `--address inline`, a trial changes this and the folder
        self._folder = os.getcwd()
        self._is_finishing = False
        self._is_closed = False
        self._lock = threading.Lock()  # so that no process starts behind the back of `finish` or `close`
        self._start()
        self._relay = threading.Thread(target=self._relay_warnings, daemon=True)
        self._relay.start()

    def finish(self) -> None:
        """Lets the trackers catch up with a search that has ended, and then closes."""
        try:
            if self._trackers:
                with self._lock:
                    self._is_finishing = True
                    self._tell("finish")
                self._relay.join(FINISH_SECONDS[self._run.phase])
            for known in map(TRACKERS.__getitem__, sorted(self._behind)):
                if known.has_server:
                    self._warn(f"{known.name} does not have all of this run yet. `tuner sync` sends the rest.")
        finally:
            self.close()

    def close(self) -> None:
        """Ends the process, so that it cannot overwrite the driver's last report. It may be called again."""
        from tuner.errors import StorageError
        from tuner.storage.store import LocalStore

        with self._lock:
            self._is_closed = True
            kill_helper(self._process)
        self._relay.join(1)
        stop_helper(self._process)
        if isinstance(self._run.store, LocalStore):
            with suppress(OSError, StorageError):
                self._run.store.delete(f"{REPORT}.{self._process.pid}.part")

    def _start(self) -> None:
        from tuner.secrets.placeholders import knowledge

        self._process = start_helper(MODULE, self._run.store, self._environment, self._folder)
        self._tell(json.dumps(_Orders(self._trackers, knowledge())))
        if self._is_finishing:
            self._tell("finish")

    def _tell(self, line: str) -> None:
        with suppress(BrokenPipeError):
            print(line, file=self._process.stdin, flush=True)

    def _relay_warnings(self) -> None:
        while True:
            for line in map(str.strip, self._process.stdout or ()):
                if line.startswith(CAUGHT_UP):
                    self._behind.discard(line.removeprefix(CAUGHT_UP))
                else:
                    self._warn(line)
            if self._is_closed or not self._behind:
                return
            time.sleep(POLL_SECONDS)  # whatever killed it may do so again
            with self._lock:
                if self._is_closed:
                    return
                stop_helper(self._process)
                if self._process.returncode >= 0:  # it failed by itself, and so would another
                    return
                self._start()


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


class _Feed:
    """Keeps one tracker up to date, in a thread that it starts."""

    def __init__(self, key: str, settings: Any, run: Run, poll_seconds: float, driver: _Driver) -> None:
        self._key = key
        self._known = TRACKERS[key]
        self._tracker: Tracker | None = None
        self._thread = _started(self._follow, settings, run, poll_seconds, driver)

    def await_last_round(self) -> None:
        """Returns once the tracker has caught up with a search that has ended, or its server has stopped answering."""
        while True:
            self._thread.join(HANG_CHECK_SECONDS)
            if not self._thread.is_alive():
                break
            if self._tracker and self._tracker.is_stuck():
                logger.warning("%s has stopped answering. `tuner sync` sends the rest.", self._known.name)
                break
        logger.warning("%s%s", CAUGHT_UP, self._key)

    def _follow(self, settings: Any, run: Run, poll_seconds: float, driver: _Driver) -> None:
        from tuner.record.text import one_line
        from tuner.secrets.redaction import redact

        has_failed = False
        while True:
            is_last = driver.has_finished.is_set()
            try:
                self._tracker = self._tracker or resolve_name(self._known.path)(run, settings)
                self._tracker.catch_up(is_last=is_last)
            except Exception as error:  # the record has it all, so the next round can try again
                if not has_failed:
                    cause = f"{type(error).__name__}: {one_line(redact(str(error)), 400)}"
                    logger.warning("%s could not be updated: %s", self._known.name, cause)
                has_failed = True
            if is_last:
                return
            driver.has_finished.wait(poll_seconds)


def _refresh_report(driver: _Driver, *, is_successor: bool) -> None:
    if driver.is_gone.wait(REPORT_SECONDS) and not is_successor:
        return
    os.nice(19)  # on Linux, of this thread alone
    run, slowdown = _open_run(driver.location)
    if is_successor and run.is_live:
        return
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


def _hide_left_secrets(driver: _Driver, orders: _Orders) -> None:
    """Takes secrets out of the files of the trials that the driver's death has cut short. Only a disk has any."""
    if not any(glob.iglob("trials/*/files*/*", root_dir=driver.location)):
        return
    time.sleep(ORPHAN_SECONDS)
    from pathlib import Path

    from tuner.core.files import command_folder
    from tuner.runners.tracker_logs import hide_left_secrets
    from tuner.secrets.placeholders import adopt_knowledge

    adopt_knowledge(*orders.secrets)
    run, _ = _open_run(driver.location)
    for trial in list(run.state.all_trials()) if run.has_own_loop else ():
        if not trial.state.is_finished:
            run.refresh()
            if run.is_live:
                return  # the next driver's trials need their secrets, and take them out themselves
            hide_left_secrets(Path(driver.location, command_folder(trial.number, trial.repeat)))


def _exit_after(threads: list[threading.Thread]) -> NoReturn:
    for thread in threads:
        thread.join()
    os.killpg(os.getpid(), signal.SIGKILL)  # with any upload that a tracker has started
    os._exit(0)


def _hand_over(run: Run, orders: _Orders) -> NoReturn:
    """Leaves the last chores to a new process, since only the end of this one stops a tracker in mid-round.

    That round would otherwise send the same points as the next follower, or as `tuner sync`.
    """
    successor = start_helper(MODULE, run.store)
    print(json.dumps(orders._replace(trackers={}, is_successor=True)), file=successor.stdin, flush=True)
    _exit_after([])


def _started(target: Callable[..., object], *arguments: object, **options: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, kwargs=options)
    thread.start()
    return thread


def main() -> None:
    """Follows the run whose location is on standard input. A second line there has its `_Orders`."""
    os.nice(10)
    os.environ["OMP_NUM_THREADS"] = "1"
    logging.getLogger("tuner").addHandler(logging.StreamHandler(sys.stdout))  # the driver shows each line
    driver = _Driver(sys.stdin.readline().rstrip("\n"))
    feeds = []
    orders = _Orders(*json.loads(sys.stdin.readline()))
    if orders.trackers:
        from tuner.secrets.placeholders import adopt_knowledge

        adopt_knowledge(*orders.secrets)
        run, slowdown = _open_run(driver.location)
        # Each has a thread of its own, so that a stalled one holds no other up.
        feeds = [_Feed(*tracker, run, POLL_SECONDS * slowdown, driver) for tracker in orders.trackers.items()]
    report = _started(_refresh_report, driver, is_successor=orders.is_successor)
    for _ in sys.stdin:
        driver.has_finished.set()
        _started(_exit_after, [_started(feed.await_last_round) for feed in feeds])
    if feeds:
        _hand_over(run, orders)
    driver.is_gone.set()
    _exit_after([report, _started(_hide_left_secrets, driver, orders)])


if __name__ == "__main__":
    main()
