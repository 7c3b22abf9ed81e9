"""A process beside the driver that reads the record, and keeps TensorBoard and Comet up to date with it."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn, Protocol

from tuner.record.run import Run
from tuner.record.text import one_line
from tuner.spec.settings.blocks import Comet, Tracking
from tuner.storage.lock import follow_lease
from tuner.storage.store import LocalStore
from tuner.views.trackers.journal import Journal

logger = logging.getLogger("tuner.views.trackers.follower")  # `__name__` is `__main__` here

LOCAL_POLL_SECONDS = 2
REMOTE_POLL_SECONDS = 30


class Tracker(Protocol):
    """A tool that is kept up to date with a journal."""

    def catch_up(self, *, is_last: bool) -> None:
        """Passes on the journal's new entries. The last call comes after the search has stopped."""


def _tensorboard(journal: Journal) -> Tracker:
    from tuner.views.trackers.tensorboard_files import TensorBoardFiles

    return TensorBoardFiles(journal)


def _comet(run: Run, settings: Comet, journal: Journal) -> Tracker:
    from tuner.views.trackers.comet.tracker import CometFollower

    return CometFollower(journal, run, settings)


def _follow(name: str, run: Run, make_tracker: Callable[[Journal], Tracker], finish: threading.Event) -> None:
    poll_seconds = LOCAL_POLL_SECONDS if isinstance(run.store, LocalStore) else REMOTE_POLL_SECONDS
    journal = Journal(run.store)
    tracker = None
    has_failed = False
    while True:
        is_last = finish.is_set()
        try:
            journal.refresh()
            tracker = tracker or make_tracker(journal)
            tracker.catch_up(is_last=is_last)
        except Exception as error:  # the record has it all, so the next round can try again
            if not has_failed:
                logger.warning("%s could not be updated: %s: %s", name, type(error).__name__, one_line(error, 400))
            has_failed = True
        if is_last:
            return
        finish.wait(poll_seconds)


def _listen(finish: threading.Event) -> NoReturn:
    for _ in sys.stdin:
        finish.set()
    os._exit(1)  # the driver is gone


def main() -> None:
    """Follows the run whose location is on standard input, and feeds its trackers until the driver is done."""
    os.nice(10)
    logging.getLogger("tuner").addHandler(logging.StreamHandler(sys.stdout))  # the driver shows each line
    run = Run(sys.stdin.readline().rstrip("\n"))
    follow_lease(run.store)
    finish = threading.Event()
    threading.Thread(target=_listen, args=(finish,), daemon=True).start()

    tracking = Tracking.model_validate(run.state.drivers[-1].settings["tracking"])
    trackers: dict[str, Callable[[Journal], Tracker]] = {}
    if tracking.tensorboard:
        trackers["TensorBoard"] = _tensorboard
    if tracking.comet:
        trackers["Comet"] = partial(_comet, run, tracking.comet)
    # Each has a thread of its own, so that a stalled Comet does not hold TensorBoard up.
    threads = [threading.Thread(target=_follow, args=(name, run, make, finish)) for name, make in trackers.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os._exit(0)


if __name__ == "__main__":
    main()
