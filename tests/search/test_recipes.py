"""Follows the recipes of docs/design.md for a new sampler and a new scheduler."""

from dataclasses import replace

import pytest

from tests.search.simulated import simulate
from tests.support import NOISY, runs_of
from tuner.core.decisions import Decision
from tuner.core.states import Cause, TrialState
from tuner.methods import factory
from tuner.methods.samplers.base import first_usable
from tuner.methods.schedulers.base import Fork, Resume, Scheduler, StartTrial
from tuner.record.run import Run
from tuner.spec.search_file import load_search
from tuner.spec.space.injection import Assignment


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


class Forks(Scheduler):
    """Pauses trial 0 after two evaluations, and replaces trial 1 with a fork of it that has trial 1's values."""

    def __init__(self, configs):
        self.configs, self.trials = configs, {}

    def observe(self, trial):
        self.trials[trial.number] = trial

    def on_result(self, trial, context):
        if (trial.number, len(trial.scores)) == (0, 2):
            return Decision.pause("to be forked", Cause.RUNG)
        if trial.number == 1:
            return Fork(
                self.trials[0], self.configs.assign([Assignment(self.configs.targets["lr"], trial.params["lr"])])
            )
        return None

    def next_action(self, backlog, context):
        if backlog.has_listed_runs:
            return StartTrial()
        if backlog.at_rungs:  # so the parent ends, and lets go of its checkpoint, before the fork reads it
            return Resume(next(iter(backlog.at_rungs)))
        return super().next_action(backlog, context)


def forking_search(project, use):
    search = {"trials": 3, "verify": False}
    project.write(NOISY, base={"dropout": 0}, runs=runs_of({"lr": 0.05}, {"lr": 0}), search=search, keep={"best": 1})
    use(scheduler=Forks(load_search(project.file).configs))


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_scheduler_starts_a_trial_from_anothers_checkpoint_with_other_values(project, use, is_killed):
    forking_search(project, use)
    if is_killed:
        assert project.crash_inline(lambda event: event["event"] == "state" and event["state"] == "completed")
    project.inline()
    state = Run(project.run).state
    parent, replaced, fork = state.trials.values()
    assert [trial.state for trial in (parent, replaced, fork)] == ["completed", "pruned", "completed"]
    assert (fork.origin.parent, fork.params) == (0, {"lr": 0})
    # At a rate of 0 the parent's weights stay as they were. Only the task's own count of steps scales the loss.
    assert fork.scores[:2] == parent.scores[:2]
    assert fork.scores[2:] == pytest.approx([parent.scores[1] * (1 + steps / 1000) / 1.012 for steps in (18, 24)])
    assert fork.score == fork.scores[2]
    assert state.spent["epochs"] == 4 + 1 + 2
    assert [file.name.partition("-")[0] for file in project.saved_files()] == ["weights"]


@pytest.mark.slow
def test_a_fork_that_has_lost_its_checkpoint_trains_from_its_start(project, use):
    forking_search(project, use)
    assert project.crash_inline(lambda event: event["event"] == "state" and event["state"] == "completed")
    for checkpoint in project.run.glob("trials/0000/checkpoint-*/state.pt"):
        checkpoint.unlink()
    project.inline()
    parent, _, fork = Run(project.run).state.trials.values()
    assert (fork.state, len(fork.scores), fork.current.inherited) == ("completed", 4, 0)
    assert fork.scores[1] > parent.scores[1]
