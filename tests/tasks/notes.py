import json
import os
from pathlib import Path


def note(name, **facts):
    """Into the working directory, which is the search file's folder."""
    with open(f".{name}", "a") as file:
        file.write(json.dumps({"pid": os.getpid(), **facts}) + "\n")


def is_first_time(name):
    marker = Path(f".once-{name}")
    was_there = marker.exists()
    marker.touch()
    return not was_there
