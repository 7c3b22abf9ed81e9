"""Leaving Ray from a program that goes on afterwards, as a notebook does."""

import subprocess
import sys

# The thread stands for the one that writes the report, and the cycles for what Tune leaves behind.
COLLECTING_MEANWHILE = """
import gc, sys, threading, time
import ray
from tuner.cluster.runtime.connection import connected

gc.set_threshold(700)  # Python's own, which the suite raises

def make_garbage(references):
    while references:
        cycle = [references.pop()]
        cycle.append(cycle)
        del cycle
        [[] for _ in range(1000)]  # enough to set off a collection
        time.sleep(0.0001)

with connected("garbage", sys.argv[1]):
    references = [ray.put(number) for number in range(3000)]
    thread = threading.Thread(target=make_garbage, args=[references])
    thread.start()
thread.join()
print("collects again:", gc.isenabled())
"""


def test_garbage_that_another_thread_makes_while_ray_shuts_down_does_not_end_the_process(cluster):
    ended = subprocess.run(
        [sys.executable, "-c", COLLECTING_MEANWHILE, cluster.address], capture_output=True, text=True, timeout=300
    )
    assert ended.stdout == "collects again: True\n", ended.stderr
