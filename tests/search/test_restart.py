"""A planner that is rebuilt from the ledger decides as the one that wrote it would have."""

import json
import random
from dataclasses import replace

import pytest

from tests.search.test_pinned import SAMPLED_CASES, SEARCH
from tuner.engine.loop import DriverLoop
from tuner.engine.simulation import SimulatedExecutor
from tuner.planning.planner import Planner
from tuner.planning.resume_compatibility import driver_event
from tuner.record.state import RunState
from tuner.spec.search_file import load_search


class ForgetfulPlanner:
    """Now and then becomes a planner that knows only the ledger, and which attempts are running."""

    def __init__(self, spec, executor, chance):
        self.spec, self.executor, self.chance = spec, executor, chance
        self.rng = random.Random(0)
        self.ledger = [driver_event(spec)]
        self.restarts = 0
        self.planner = self.planner_from_ledger()

    def __getattr__(self, name):
        return getattr(self.planner, name)

    def planner_from_ledger(self):
        state = RunState()
        for event in self.ledger:
            state.apply(event)

        def write(event):
            self.ledger.append(replace(event, time=self.executor.now))
            state.apply(self.ledger[-1])

        return Planner(self.spec, state, write, lambda: self.executor.now)

    def next_attempt(self, slot):
        if self.rng.random() < self.chance:
            old, self.planner = self.planner, self.planner_from_ledger()
            trials = self.planner._trials
            trials.workers = old._trials.workers
            for number, running in old._trials.running.items():
                source = self.planner._sources[old._sources.index(running.source)]
                trials.running[number] = replace(running, source=source)
                trials.dequeue(trials.state.trial(number))
            self.restarts += 1
        return self.planner.next_attempt(slot)


def pace(config):
    return 0.3 + config["x"]


CASES = {name: (*SAMPLED_CASES[name], None) for name in ("baselines", "crashes", "nested", "repeats", "timeout")}
CASES["many trials"] = SAMPLED_CASES["crashes"][0], 4, {"budget": "170 epochs"}, {}, None
CASES["a budget in time"] = SAMPLED_CASES["budget"][0], 3, {"budget": "90 s"}, {}, pace
CASES["a past"] = SAMPLED_CASES["budget"][0], 3, {"budget": "120 epochs", "learn_from": "past.csv"}, {}, None
PAST = "x,lr,score\n0.3,0.003,9\n0.2,0.01,8\n0.5,0.001,6\n0.7,0.1,3\n0.9,0.5,1\n"


@pytest.mark.parametrize(("method", "case"), [*(("auto", case) for case in CASES), ("random", "a budget in time")])
def test_restarts_at_random_points_change_no_decision(tmp_path, method, case):
    score, workers, limits, changes, seconds = CASES[case]
    (tmp_path / "search.json").write_text(json.dumps({**SEARCH, **changes, "search": {"method": method, **limits}}))
    (tmp_path / "past.csv").write_text(PAST)
    spec = load_search(tmp_path / "search.json", open_task=False)

    def run(chance):
        executor = SimulatedExecutor(spec, score, workers, seconds)
        planner = ForgetfulPlanner(spec, executor, chance)
        executor.execute(DriverLoop(planner))
        return planner

    undisturbed, restarted = run(0), run(0.3)
    assert restarted.restarts >= 3
    assert restarted.ledger == undisturbed.ledger
