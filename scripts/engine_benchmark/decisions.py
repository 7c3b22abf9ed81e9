"""python decisions.py SEARCH_FILE

Prints how many decisions the planner makes for 256 simulated workers in a second of CPU time.
"""

from __future__ import annotations

import sys
import time

import tuner

if __name__ == "__main__":
    began = time.process_time()
    result = tuner.simulate(sys.argv[1], lambda _, x, epoch: sum((v - 0.3) ** 2 for v in x.values()) + 1 / epoch, 256)
    print(sum(len(trial["scores"]) for trial in result["trials"]) / (time.process_time() - began))
