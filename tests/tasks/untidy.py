"""Leaves its process the worse for each trial, in the way that `fault` names."""

import gc
import os
import resource
import sys
import threading

import psutil
from notes import note
from scripted import Scripted

MEGABYTE = 1 << 20
LEAKED = vars(sys).setdefault("leaked", [])  # as a library would, since this module is imported anew after a change


def leak_memory():
    if not LEAKED:  # room for two trials, and not for three
        limit = psutil.Process().memory_info().vms + 2500 * MEGABYTE
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    LEAKED.append(bytes(1000 * MEGABYTE))  # never touched, so it takes only addresses


def leak_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
    LEAKED.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(250))


def leak_threads():
    for _ in range(100):
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def break_the_collector():
    def collect():
        raise RuntimeError("cannot collect")

    gc.collect = collect


def run_out_of_memory():
    raise MemoryError


def raise_an_error():
    raise ValueError("an ordinary error")


FAULTS = {
    "leak memory": leak_memory,
    "leak files": leak_files,
    "leak threads": leak_threads,
    "close stdout": lambda: sys.stdout.close(),
    "break the collector": break_the_collector,
    "need too much": run_out_of_memory,
    "raise an error": raise_an_error,
}


class Untidy(Scripted):
    def setup(self, config, trial):
        note("attempts", trial=trial.number)
        super().setup(config, trial)
        if config["fault"]:
            FAULTS[config["fault"]]()
