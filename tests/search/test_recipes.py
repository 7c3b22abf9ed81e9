"""Follows the recipes of docs/design.md for a new sampler and a new scheduler."""

from dataclasses import replace

import pytest

from tests.search.simulated import simulate
from tests.support import runs_of
from tuner.core.decisions import Decision
from tuner.core.states import Cause, TrialState
from tuner.methods import factory
from tuner.methods.samplers.base import first_usable
from tuner.methods.schedulers.base import Resume, Scheduler, StartTrial


@pytest.fixture
def use(monkeypatch):
    """Names parts of a method in the factory."""
    plain = factory._plain_method

    def install(**parts):
        monkeypatch.setattr(factory, "_plain_method", lambda *args, **kwargs: replace(plain(*args, **kwargs), **parts))

    return install


def test_a_sampler_chooses_the_configs(tmp_path, use):
    class Diagonal:
        def suggest(self, history, rng, is_usable):
            return first_usable((dict.fromkeys(history.space.dimensions, x) for x in (0.2, 0.4, 0.6)), is_usable)

    use(sampler=Diagonal())
    result = simulate(tmp_path, lambda number, config, epoch: config["x"], search={"trials": 3})
    assert [trial["params"] for trial in result["trials"]] == [{"x": x, "y": x} for x in (0.2, 0.4, 0.6)]


def test_a_scheduler_is_asked_about_every_result_without_halving(tmp_path, use):
    class TakesTurns(Scheduler):
        def on_result(self, trial, context):
            assert (context.workers, context.can_pause) == (1, True)
            if trial.scores[-1] < 0:
                return Decision(TrialState.PRUNED, "it went below zero")
            return Decision.pause("another trial's turn", Cause.RUNG)

        def next_action(self, backlog, context):
            if backlog.can_start_trial:
                return StartTrial()
            behind = min(backlog.at_rungs, key=lambda trial: (len(trial.scores), trial.number), default=None)
            return behind and Resume(behind)

    order = []

    def score(number, config, epoch):
        order.append(number)
        return config["x"] - epoch / 10

    use(scheduler=TakesTurns())
    settings = {"search": {"trials": 2, "halving": False}, "loop": {"length": "4 epochs"}}
    result = simulate(tmp_path, score, workers=1, runs=runs_of({"x": 0.9}, {"x": 0.15}), **settings)
    assert order == [0, 1, 0, 1, 0, 0]
    assert [trial["state"] for trial in result["trials"]] == ["completed", "pruned"]
