"""What the commands that read a run share: opening it, printing JSON, and starting quickly."""

from __future__ import annotations

import atexit
import gc
import json
import sys
from typing import TYPE_CHECKING, Any

from tuner.views.terminal.streams import warn

if TYPE_CHECKING:
    from tuner.views.results import RunResults

OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
_USUAL_THRESHOLDS = gc.get_threshold()


def opened(location: str) -> RunResults:
    """Opens a run, and warns of what cannot be read."""
    from tuner.views.results import open_run

    run = open_run(location)
    for damage in run.damage:
        warn(damage)
    return run


def collect_garbage_seldom() -> None:
    """Speeds up a command that only reads. It makes many objects and hardly any garbage, so collecting is wasted."""
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or Python collects once more on its way out


def collect_garbage_as_usual() -> None:
    """Undoes that for a command that runs the user's code, whose garbage may hold large tensors."""
    gc.set_threshold(*_USUAL_THRESHOLDS)
    atexit.unregister(gc.freeze)


def print_json(value: Any) -> None:
    """Prints strict JSON: indented for a terminal, and on one line for a program."""
    indent = 2 if sys.stdout.isatty() else None
    print(json.dumps(value, allow_nan=False, indent=indent), flush=True)
