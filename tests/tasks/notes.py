"""Notes that outlast a trial. They lie in the project's own folder, since relative paths are each trial's own."""

import json
import os
from pathlib import Path

PROJECT = Path(__file__).parent


def note(name, **facts):
    with open(PROJECT / f".{name}", "a") as file:
        file.write(json.dumps({"pid": os.getpid(), **facts}) + "\n")


def is_first_time(name):
    marker = PROJECT / f".once-{name}"
    was_there = marker.exists()
    marker.touch()
    return not was_there
