"""A function that counts its steps, resumes from its checkpoint, and misbehaves in the way that `fault` names.

It needs no torch, so its worker starts in a third of the time that a task's does.
"""

import gc
import itertools
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from notes import note

import tuner

MEGABYTE = 1 << 20


def leaked():
    """Keeps things as a library would. A global of this module would be read through after each trial, and dropped."""
    return vars(sys).setdefault("leaked", [])


def leak_memory():
    if not leaked():  # room for two trials, and not for three
        limit = psutil.Process().memory_info().vms + 2500 * MEGABYTE
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    leaked().append(bytes(1000 * MEGABYTE))  # never touched, so it takes only addresses


def leak_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
    leaked().extend(os.open(os.devnull, os.O_RDONLY) for _ in range(250))


def leak_threads():
    for _ in range(100):
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def break_the_collector():
    def collect():
        raise RuntimeError("cannot collect")

    gc.collect = collect


def hog_memory():
    time.sleep(3)  # so that the trial beside this one is running by then
    hoard = []
    for _ in range(60):
        hoard.append(b"x" * 100_000_000)
        time.sleep(0.1)
    raise ValueError("6 GB went unnoticed")


def run_out_of_memory():
    raise MemoryError


def raise_an_error():
    raise ValueError("an ordinary error")


def hang():
    time.sleep(1000)


FAULTS = {
    "leak memory": leak_memory,
    "leak files": leak_files,
    "leak threads": leak_threads,
    "break the collector": break_the_collector,
    "hog memory": hog_memory,
    "need too much": run_out_of_memory,
    "raise an error": raise_an_error,
    "hang": hang,
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


def train(config):
    print(f"starting with x={config['x']}")
    note("starts", x=config["x"], hash=hash("word"))
    checkpoint = tuner.get_checkpoint()
    for step in itertools.count(int((checkpoint / "steps").read_text()) if checkpoint else 0):
        note("steps", x=config["x"], step=step)
        time.sleep(config["sleep"])
        if config["fault"] and step == config["fault_step"]:
            FAULTS[config["fault"]]()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "steps").write_text(str(step + 1))
            tuner.report({"score": config["x"] + (step + 1) / 100}, checkpoint=folder)
