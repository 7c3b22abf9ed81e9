"""A search that completes has its winner's model, and reports the score of that model."""

import pytest

import tuner
from tests.support import runs_of

TRAINING = """
import os, pathlib, tempfile, tuner

def train(config):
    # A trial's second training is worse than its first, as if by chance.
    mark = pathlib.Path(__file__).with_name(f".trained-{config['x']}-{config.get('fold')}")
    is_again = mark.exists()
    mark.touch()
    if is_again and mark.with_name(".broken").exists():
        raise RuntimeError("the data is gone")
    for epoch in (2, 1, 0):
        metrics = {"loss": config["x"] + 0.2 * is_again + epoch / 100, "latency": 10 - config["x"]}
        with tempfile.TemporaryDirectory() as folder:
            model = pathlib.Path(folder, "model")
            model.write_text(str(metrics["loss"]))
            saves = epoch == 0 and config["x"] > 0
            tuner.report(metrics, checkpoint=model if saves else None)
"""
FAST = ("objective.subject_to", ["latency < 6.5"])


def search(project, *values, **changes):
    (project.folder / "training.py").write_text(TRAINING)
    settings = {
        "task": "training.py:train",
        "base": {"x": 1},
        "objective": {"metric": "loss", "mode": "min"},
        "loop": {"length": "3 epochs"},
        "search": {"method": "queue"},
        "keep": {"best": 1},
        "runs": runs_of(*({"x": x} for x in values)),
    }
    return project.write(settings, **changes)


def assert_winner(run, number, loss):
    assert run.phase == "completed"
    assert (run.best()["number"], run.best()["score"]) == (number, pytest.approx(loss))
    assert float((tuner.load_best(run) / "model").read_text()) == pytest.approx(loss)


def test_each_new_leader_trains_again_until_one_has_its_model(project):
    search(project, 1, 4, 4.1, 5).inline()
    run = project.inline(FAST)
    assert_winner(run, 1, 4.2)
    assert [len(trial.restarts) for trial in run.state.trials.values()] == [0, 1, 1, 0]


def test_a_lost_leader_trains_again_before_new_trials_use_up_the_budget(project):
    search(project, 1, 4, 5, 6, 7, search={"budget": "7 epochs"}).inline()
    run = project.inline(FAST, ("search.budget", "12 epochs"))
    assert_winner(run, 1, 4.2)
    assert run.state.spent["epochs"] == 12


def test_a_driver_that_dies_while_the_winner_trains_again_is_followed_by_one_that_finishes_it(project):
    search(project, 1, 4).inline()
    search(project, 1, 4, objective={"subject_to": FAST[1]}, search={"target": 5})
    assert project.crash_inline(lambda event: event.get("score") is not None)
    assert_winner(project.inline(), 1, 4.2)


def test_a_file_that_is_damaged_during_the_search_is_noticed_at_its_end(project):
    def damage(event):
        if event["trial"] == 1:
            for file in project.run.glob("trials/0000/*/model"):
                file.write_text("9.9")

    run = search(project, 1, 4).inline(spy=lambda event: event["event"] == "state" and damage(event))
    assert_winner(run, 0, 1.2)


def test_a_leader_that_the_budget_cut_off_gives_way_until_a_larger_one_pays_for_it(project):
    run = search(project, 4, 1, search={"budget": "5 epochs"}).inline()
    assert_winner(run, 0, 4)
    assert "search.budget" in run.status()["trials"][1]["passed_over"]
    assert_winner(project.inline(("search.budget", "8 epochs")), 1, 1.2)


def test_a_leader_that_the_target_cut_off_trains_to_its_save(project):
    assert_winner(search(project, 4, 1, search={"target": 2}).inline(), 1, 1.2)


def test_a_config_that_never_saves_is_trained_again_only_once(project):
    search(project, 4, 0).inline()
    run = project.inline()
    assert_winner(run, 0, 4)
    assert len(run.trial(1).restarts) == 1


def test_a_search_fails_if_no_trial_that_may_win_can_get_a_model(project):
    search(project, 1, 4, 5, search={"budget": "10 epochs"}).inline()
    status = project.inline(FAST).status()
    assert status["state"] == "failed"
    assert "trial 1, has no model, and search.budget has too little left" in status["reason"]
    assert [trial["score"] for trial in status["trials"]] == [1, 4, 5]

    (project.folder / ".broken").touch()
    status = project.inline(FAST, ("search.budget", "30 epochs")).status()
    assert "trial 1 failed when it was trained again" in status["reason"]
    assert status["trials"][2]["score"] == 5


@pytest.mark.slow
def test_a_confirmed_winner_and_one_with_repeats_get_back_what_is_missing(project):
    run = search(project, 1, 4, repeats={"seeds": 2}, search={"confirm": {"top": 2, "seeds": 2}}).inline()
    for file in run.model().files():
        (project.run / file.path).unlink()
    run = project.inline()
    assert_winner(run, 0, 1.2)
    assert all(repeat.weights for repeat in run.model().repeats)
    assert run.state.confirmation
