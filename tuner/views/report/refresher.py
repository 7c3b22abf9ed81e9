"""A process beside the driver that keeps the run's report fresh, with a small share of one core.

The driver ends it, and then writes the last report itself.
"""

from __future__ import annotations

import os
import sys
import threading
import time

LOCAL_SECONDS = 5
REMOTE_SECONDS = 60  # the page is 5 MB
MAX_BUSY_SHARE = 0.03


def _wait_for_the_driver(is_gone: threading.Event) -> None:
    sys.stdin.read()
    is_gone.set()


def _keep_fresh(location: str, driver_is_gone: threading.Event) -> None:
    from tuner.record.run import Run
    from tuner.storage.lock import follow_lease
    from tuner.storage.store import LocalStore
    from tuner.views.report.render import write_report

    run = Run(location)
    follow_lease(run.store)
    drivers = len(run.state.drivers)
    least_seconds = LOCAL_SECONDS if isinstance(run.store, LocalStore) else REMOTE_SECONDS
    shown = None
    while True:
        started = time.process_time()
        is_last = driver_is_gone.is_set()
        try:
            run.refresh()
            if len(run.state.drivers) > drivers:
                return  # another driver has taken over, with a refresher of its own
            if shown != (run.reader.count, run.phase):
                write_report(run)
                shown = (run.reader.count, run.phase)
        except Exception:  # the next round tries again, and the driver warns if its own report fails too
            pass
        if is_last:
            return  # the driver was killed, and the page now says so and no longer reloads
        if driver_is_gone.wait(max(least_seconds, (time.process_time() - started) / MAX_BUSY_SHARE)):
            time.sleep(0.2)  # a dying process closes its pipes and its lock in no fixed order


def main() -> None:
    """Rewrites the report of the run whose location is on standard input, for as long as the driver lives."""
    os.nice(19)
    os.environ["OMP_NUM_THREADS"] = "1"
    location = sys.stdin.readline().rstrip("\n")
    driver_is_gone = threading.Event()
    threading.Thread(target=_wait_for_the_driver, args=(driver_is_gone,), daemon=True).start()
    # Nothing is imported before this, so that a short search pays nothing.
    if not driver_is_gone.wait(LOCAL_SECONDS):
        _keep_fresh(location, driver_is_gone)
    os._exit(0)


if __name__ == "__main__":
    main()
