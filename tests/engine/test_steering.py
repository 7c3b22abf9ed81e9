import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import tuner
from tests.search.simulated import QUICK
from tests.support import runs_of, wait_for
from tuner.cli import steer
from tuner.cli.main import app
from tuner.errors import InputError
from tuner.record.requests import STOP, Request, submit
from tuner.record.run import Run, is_run
from tuner.storage.store import open_store
from tuner.storage.uris import joined

ENDLESS = {"rounds": 10**6, "sleep": 0.05}


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def steer_a_live_search(location):
    def trials():
        return tuner.open_run(location).status()["trials"] if is_run(open_store(location)) else []

    wait_for(lambda: trials() and trials()[0]["scores"])
    try:
        with pytest.raises(InputError, match="breaks the constraint `x < 2`"):
            steer.add(Run(location), ["x=3"])
        added = steer.add(Run(location), ["x=1.5", "rounds=2", "name=hunch"])
        assert added.startswith("Added trial 1 (hunch)") and "The space does not have x=1.5. " in added
        assert steer.stop(Run(location), 0) == "Stopped trial 0."
        wait_for(lambda: len(trials()) == 3 and trials()[2]["scores"])
    finally:
        steer.stop(Run(location), None)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["folder", "s3"])
def test_a_live_search_takes_a_trial_drops_one_and_stops(project, request, storage):
    storage = request.getfixturevalue("s3") if storage == "s3" else str(project.folder / "runs")
    project.write(QUICK, base=ENDLESS, constraints=["x < 2"], storage=storage)
    with ThreadPoolExecutor() as pool:
        steering = pool.submit(steer_a_live_search, joined(storage, "project"))
        status = project.inline().status()
        steering.result()
    assert (status["state"], status["reason"], status["damage"]) == ("completed", "was stopped by `tuner stop`", [])
    assert [trial["state"] for trial in status["trials"][:2]] == ["pruned", "completed"]
    assert status["trials"][0]["reason"] == "stopped by `tuner stop`"
    assert len(status["trials"]) == 3
    assert command("status", joined(storage, "project")).stdout.startswith("project is stopped by `tuner stop`.")


@pytest.mark.slow
def test_a_stopped_retraining_that_cannot_resume_is_replayed_and_its_early_score_never_counts(project):
    search = {"method": "queue", "confirm": {"top": 1, "seeds": 2}}
    project.write(QUICK, base={"rounds": 20}, runs=runs_of({"x": 0.1}), search=search)
    expected = project.inline(("name", "alone")).best()["confirmed"]

    def stop_in_the_last_retraining(event):
        if (event["event"], event["trial"]) == ("evaluation", 2) and not (project.run / "requests").exists():
            submit(open_store(project.run), Request(STOP))
            time.sleep(5)  # the longest that the driver goes without looking for requests

    stopped = project.inline(spy=stop_in_the_last_retraining)
    assert [retraining["state"] for retraining in stopped.status()["retrainings"]] == ["completed", "paused"]
    assert "confirmed" not in stopped.best()
    assert project.inline().best()["confirmed"] == expected


def test_requests_outlive_a_crash_and_are_acted_on_once(project):
    project.write(QUICK).crash_inline(lambda event: event["event"] == "evaluation")
    assert "takes effect when" in command("stop", project.run, 0).stdout
    assert command("add", project.run, "x=0.99").exit_code == 0
    (project.run / "requests" / "junk.json").write_text("[")
    project.crash_inline(lambda event: event["event"] == "evaluation")
    trials = project.inline().status()["trials"]
    assert [(trial["state"], len(trial["scores"])) for trial in trials] == [("pruned", 1)] + [("completed", 2)] * 3
    assert [trial["params"]["x"] == 0.99 for trial in trials] == [False, True, False, False]


def test_bad_requests_are_refused_at_once(project):
    project.write(QUICK).inline()
    for words, expected in [
        (["add", "slep=1"], "Did you mean 'sleep'?"),
        (["add", "x=abc"], "expected a number"),
        (["add", "x=[1, 2]"], "not a range"),
        (["add", "x"], "expected KEY=VALUE"),
        (["add", "loop.length=soon"], "loop.length"),
        (["stop", "9"], "there is no trial 9"),
        (["stop", "0"], "already completed"),
        (["stop"], "not running"),
    ]:
        result = command(words[0], project.run, *words[1:])
        assert (result.exit_code, expected in result.stderr) == (2, True), result.stderr
    assert not (project.run / "requests").exists()


def test_without_a_base_an_added_trial_takes_the_leaders_other_values(project):
    project.write(QUICK, base=None, space={"allocate|epochs": [1, 2]})
    best = project.inline().best()["params"]
    assert "Did you mean 'epochs'?" in command("add", project.run, "epoch=3").stderr
    command("add", project.run, "epochs=3")
    assert project.inline().best()["config"] == {"x": best["x"], "epochs": 3}


def test_a_function_is_confirmed_and_its_winner_trained_again_with_overrides(project):
    project.write(QUICK, runs=runs_of({"x": 0.1}), search={"confirm": {"top": 1}})
    best = project.inline().best()
    assert len(set(best["confirmed"]["scores"])) == 3
    assert best["confirmed"]["gain"]["mean"] == pytest.approx(best["params"]["x"] - 0.1)

    assert "Did you mean 'rounds'" in command("train", project.run, "base.round=5").stderr
    result = command("train", project.run, "base.rounds=5")
    assert result.exit_code == 0, result.output
    retrained = project.run.with_name("project-retrained")
    assert tuner.open_run(retrained).best()["scores"][:2] == best["scores"]
    assert (tuner.load_best(retrained) / "model.txt").read_text() == f"{best['params']['x']} after 5"
