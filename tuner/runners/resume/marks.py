"""Notes where a resumed training joins the one that made its checkpoint, so that what both have logged counts once."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from tuner.core.tracking import RESUMES_VARIABLE


def dividing_time() -> float | None:
    """Returns a time after all that has been logged and before all that will be, or None without a tracker."""
    if RESUMES_VARIABLE not in os.environ:
        return None
    now = time.time()
    time.sleep(0.001)  # MLflow's times are whole milliseconds
    return now


def mark_arrival(left_at: float | None) -> None:
    """Notes that the code is again at the place where an earlier attempt took this `dividing_time`."""
    if left_at is None or (now := dividing_time()) is None:
        return
    with suppress(OSError), open(os.environ[RESUMES_VARIABLE], "a") as file:  # a full disk need not fail the trial
        print(left_at, now, file=file)
