"""Functions that get a SIGTERM in their first call, and take it in their own ways."""

import os
import signal
import sys
from pathlib import Path


class Terminated(SystemExit):
    """As Lightning's, which has no code."""


def train(config):
    marker = Path(__file__).with_name("signalled")
    if marker.exists():
        return 2
    marker.touch()
    earlier = signal.getsignal(signal.SIGTERM)
    handlers = {"exits": lambda *_: sys.exit(0), "returns": lambda *_: None}
    signal.signal(signal.SIGTERM, handlers.get(config["how"], earlier))
    try:
        os.kill(os.getpid(), signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    if config["how"] == "raises":
        raise Terminated
    return 1
