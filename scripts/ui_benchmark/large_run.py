"""Writes the folder of a large run, from a simulated search."""

from __future__ import annotations

import math
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.engine.loop import DriverLoop
from tuner.engine.simulation import SimulatedExecutor
from tuner.planning.planner import Planner
from tuner.planning.resume_compatibility import driver_event
from tuner.record.events import Event
from tuner.record.ledger.segments import LedgerReader, LedgerWriter
from tuner.record.run import create_run
from tuner.record.state import RunState
from tuner.spec.search_file import load_search
from tuner.storage.store import LocalStore

WORKERS = 16
SEARCH = """
task: task.py:Task
base: {lr: 0.001, decay: 0.01, dropout: 0.1, width: 64, batch_size: 32, optimizer: adam}
objective: {metric: loss, mode: min}
space:
  allocate|lr: {loguniform: [1e-5, 0.1]}
  allocate|decay: {loguniform: [1e-4, 1]}
  allocate|dropout: {uniform: [0, 0.5]}
  allocate|width: {logint: [16, 512]}
  allocate|batch_size: [16, 32, 64, 128]
  allocate|optimizer: [adam, sgd, lion]
search: {method: random, trials: %d, halving: true}
loop: {length: 9 epochs}
"""


def _loss(number: int, config: dict[str, Any], epoch: int) -> float:
    floor = 0.2 + 0.05 * (math.log10(config["lr"]) + 2.5) ** 2 + 4 / config["width"] + 0.2 * config["dropout"]
    return floor + 1 / epoch + random.Random(f"{number} {epoch}").gauss(0, 0.01)


def simulated_events(folder: Path, trials: int) -> list[Event]:
    """Returns all that a search of six parameters records."""
    file = folder / "search.yaml"
    file.write_text(SEARCH % trials)
    spec = load_search(file, open_task=False)
    executor = SimulatedExecutor(spec, _loss, WORKERS)
    state = RunState()
    events: list[Event] = []

    def record(event: Event) -> None:
        events.append(replace(event, time=executor.now))
        state.apply(events[-1])

    record(driver_event(spec))
    planner = Planner(spec, state, record, lambda: executor.now)
    executor.execute(DriverLoop(planner))
    record(planner.ending())
    return events


def append_events(folder: Path, events: list[Event]) -> None:
    """Adds events to the run in this folder, which is made if it is new."""
    store = LocalStore(str(folder))
    if not folder.exists():
        create_run(store, folder.name)
    reader = LedgerReader(store)
    reader.skip_to_end()
    writer = LedgerWriter(reader)
    for event in events:
        writer.append(event)
    writer.close()
