"""The driver's side of the follower: starting it, passing on its warnings, and letting it finish."""

from __future__ import annotations

import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tuner.core.states import SearchState
from tuner.record.run import Run
from tuner.spec.settings.blocks import Tracking
from tuner.views.trackers.helper_process import start_helper, stop_helper

# How long the driver waits for the follower, by how the search ended.
FINISH_SECONDS = {SearchState.COMPLETED: 90, SearchState.FAILED: 30, SearchState.INTERRUPTED: 5}


@contextmanager
def following(run: Run, tracking: Tracking, warn: Callable[[str], None]) -> Iterator[None]:
    """Keeps Comet and TensorBoard up to date with a run during the block, if the search file turns them on."""
    if not tracking.comet and not tracking.tensorboard:
        yield
        return
    process = start_helper("tuner.views.trackers.follower", run.store)

    def relay_warnings() -> None:
        for line in process.stdout or ():
            warn(line.strip())

    relay = threading.Thread(target=relay_warnings, daemon=True)
    relay.start()
    try:
        yield
        with suppress(BrokenPipeError):
            print("finish", file=process.stdin, flush=True)
        process.wait(FINISH_SECONDS[run.phase])
    except subprocess.TimeoutExpired:
        if tracking.comet:
            warn("Comet does not have all of this run yet. `tuner sync` sends the rest.")
    finally:
        process.kill()
        relay.join(1)
        stop_helper(process)
