"""The driver's side of the follower: starting it, passing on what it says, and letting it finish."""

from __future__ import annotations

import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tuner.record.run import Run
from tuner.record.storage import Store
from tuner.spec.settings import Tracking

FINISH_SECONDS = {"completed": 90, "failed": 30, "interrupted": 5}


def start_helper(module: str, store: Store) -> subprocess.Popen[str]:
    """The helper reads the run's location from its input, and ends when that closes. Ctrl-C does not reach it."""
    process = subprocess.Popen(
        [sys.executable, "-m", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )
    print(store.location, file=process.stdin, flush=True)
    return process


@contextmanager
def following(run: Run, tracking: Tracking, warn: Callable[[str], None]) -> Iterator[None]:
    if not tracking.comet and not tracking.tensorboard:
        yield
        return
    process = start_helper("tuner.tracking.follower", run.store)

    def relay() -> None:
        for line in process.stdout or ():
            warn(line.strip())

    relaying = threading.Thread(target=relay, daemon=True)
    relaying.start()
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
        process.wait()
        relaying.join(1)
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.close()
