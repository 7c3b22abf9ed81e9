"""Who is stopped early under default settings, and who is not."""

import math
import random
import time

import pytest

import tuner
from tests.search.simulated import QUICK
from tests.support import runs_of
from tuner.core.steps import step_name
from tuner.record.requests import STOP, Request, submit
from tuner.record.run import Run
from tuner.storage.store import open_store
from tuner.views.terminal.leaderboard import outcome_lines


def searched(project, report, xs, reports=30, returns=None, **changes):
    """Runs a function for each x. `report` and `reports` are expressions in x and the count of reports, n."""
    search = {
        "task": "curves.py:train",
        "base": {"x": 0, "report": report, "reports": reports, "returns": returns},
        "objective": {"metric": "score", "mode": "max"},
        "space": {"allocate|x": {"uniform": [0, 1]}},
        "runs": runs_of(*({"x": x} for x in xs)),
        "search": {"method": "random", "trials": len(xs)},
    }
    return project.write(search, **changes).inline()


def endings(result):
    trials = result["trials"] if isinstance(result, dict) else result.status()["trials"]
    return [(trial["state"], len(trial["scores"])) for trial in trials]


def stopped_at(result):
    return [count for state, count in endings(result) if state != "completed"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["loss", "Epoch", "trainer/global_step"], "trainer/global_step"),
        (["time/iterations", "time/total_timesteps"], "time/total_timesteps"),
        (["EPOCH", "Iter"], "Iter"),
        (["steps_per_second", "step_size", "epoch"], "epoch"),
        (["loss"], None),
    ],
)
def test_the_step_is_found_by_its_name(names, expected):
    assert step_name(dict.fromkeys(names, 1)) == expected


@pytest.mark.parametrize(
    ("beside", "objective", "steps"),
    [
        ("", {}, [1, 2, 3, 4]),
        ("'step': 250 * (n - 1)", {}, [0, 250, 500, 750]),
        ("'epoch': n / 2", {}, [0.5, 1, 1.5, 2]),
        ("'iter': n % 2, 'epoch': n // 2", {}, [1, 0, 1, 0]),
        ("'step': n, 'tokens': 64 * n", {"step": "tokens"}, [64, 128, 192, 256]),
    ],
)
def test_a_score_keeps_its_own_step(project, beside, objective, steps):
    searched(project, f"{{'score': x + n, {beside}}}", [1, 2], reports=4, objective=objective)
    curve = tuner.open_run(project.run).curves().query("trial == 1")
    assert list(curve["steps"]) == steps
    assert list(curve["epochs"]) == [1, 2, 3, 4]


def test_a_score_without_the_named_step_is_an_error(project):
    run = searched(project, "{'score': n, 'token': n}", [1], objective={"step": "tokens"})
    assert "objective.step names 'tokens'" in run.trial(0).reason


def test_nobody_is_judged_on_a_score_at_step_0(project):
    report = "{'step': 250 * (n - 1), 'score': x - 1 / n if n > 1 else -9 - 9 * x}"
    run = searched(project, report, [0.1, 0.2, 0.3, 0.4, 0.9, 0.05], reports=11)
    assert run.best()["params"] == {"x": 0.9}
    assert stopped_at(run) == [2]


def test_episodes_of_different_lengths_are_compared_at_equal_steps(project):
    # Each training has 3,000 steps. Episodes are short where x is high, so those trail after any count of them.
    report = "{'global_step': n * 10 / x, 'score': (1 + x) * n * 10 / x}"
    run = searched(project, report, [0.1, 0.2, 0.25, 0.3, 0.5, 0.15], reports="round(300 * x)")
    assert run.state.length.usual.counter == "steps"
    assert [state for state, _ in endings(run)] == ["completed"] * 5 + ["pruned"]


def test_a_tuned_batch_size_is_compared_at_equal_epochs(project):
    # Each training has 10 epochs, and is evaluated every 100 steps.
    report = "{'step': 100 * n, 'epoch': n / x, 'score': (100 + x) * n / x}"
    run = searched(project, report, [2, 3, 4, 5, 8, 2.5], reports="round(10 * x)")
    assert run.state.length.usual.counter == "own_epochs"
    assert [state for state, _ in endings(run)] == ["completed"] * 5 + ["pruned"]


def test_one_lucky_episode_does_not_win_under_a_mean(project):
    report = "{'score': 100 if (x, n) == (1, 3) else x + n % 2}"
    run = searched(project, report, [1, 2], reports=12, objective={"use": {"mean_of_last": 4}})
    assert [trial["score"] for trial in tuner.open_run(project.run).status()["trials"]] == [1.5, 2.5]
    assert run.status()["objective"]["use"] == {"mean_of_last": 4}


@pytest.mark.slow
def test_a_tasks_mean_goes_with_its_last_weights(project):
    objective = {"use": {"mean_of_last": 2}}
    run = project.write(runs=runs_of({"scores": [9, 4, 2]}), objective=objective).inline()
    assert run.best()["score"] == 3
    assert run.best()["final"]["weight"] == 6


def test_a_returned_score_stands_and_a_pruned_trials_reports_do_not_beat_it(project):
    run = searched(project, "{'score': x - 1 / n}", [3, 4, 5, 1], returns="x / 10")
    assert [trial["score"] for trial in run.status()["trials"][:3]] == [0.3, 0.4, 0.5]
    assert run.trial(3).state == "pruned"
    assert run.best()["score"] == 0.5


def test_a_skipped_nan_ends_nothing_unless_no_score_is_finite(project):
    run = searched(project, "{'score': nan if n < x else n}", [2, 9], reports=3, objective={"on_nan": "skip"})
    assert [(trial["state"], trial["scores"]) for trial in run.status()["trials"]] == [
        ("completed", [None, 2, 3]),
        ("diverged", [None, None, None]),
    ]


def test_there_is_no_rung_after_the_last(play):
    def score(number, config, epoch):
        return config["x"] if epoch < 5 else 2 - config["x"] - 0.9 * (number == 1)

    def lengths(**halving):
        search = {"method": "queue", "halving": {"first": "3 epochs", **halving}}
        return [count for _, count in endings(play(score, 1, runs=runs_of({"x": 0.2}, {"x": 0.6}), search=search))]

    assert lengths() == [27, 9]
    assert lengths(last="3 epochs") == [27, 27]


@pytest.mark.parametrize("method", ["auto", "random"])
@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("shows", ["in the curve", "in the rate"])
def test_nobody_is_judged_inside_a_warmup(play, method, workers, shows):
    def score(number, config, epoch):
        learned = config["x"] * (1 - 0.7 ** max(0, epoch - 10))
        if shows == "in the rate":  # a poor config leads by far while the rate rises
            return {"score": learned + (1 - config["x"]) * 0.5 * (epoch <= 10), "lr": min(epoch, 10)}
        return learned + random.Random(1000 * number + epoch).gauss(0, 0.002)

    result = play(score, workers, search={"method": method, "trials": 20}, loop={"length": "60 epochs"})
    assert min(stopped_at(result)) > 10


def test_the_reference_trains_to_its_end_and_the_next_takes_the_place_of_one_that_fails(play):
    def score(number, config, epoch):
        return math.nan if (number, epoch) == (0, 5) else config["x"] - 1 / epoch

    runs = runs_of({"x": 0.9}, {"x": 0.01}, {"x": 0.02})
    result = play(score, runs=runs, search={"trials": 12})
    assert endings(result)[:2] == [("diverged", 5), ("completed", 27)]
    assert endings(result)[2][0] == "pruned"


def test_the_summary_gives_the_gain_over_a_poor_baseline(project):
    run = searched(project, "{'score': x - 0.5**n}", [0.1, 0.9, 0.5], search={"method": "auto"})
    assert "+0.8 against the baseline, trial 0" in " ".join(outcome_lines(run))


def test_halving_gives_up_the_rungs_that_mislead_and_says_so(project, capsys):
    report = "{'score': (90 - 6 * x) * (1 - 0.5**n) if n <= 30 else 91 + 4 * x}"
    run = searched(project, report, [0.1, 0.3, 0.5, 0.2, 0.9], reports=60)
    assert run.best()["score"] == pytest.approx(94.6)
    assert "Early ranks mislead" in capsys.readouterr().out
    assert "Early ranks mislead" in " ".join(outcome_lines(Run(project.run)))


def test_a_late_bloomer_wins_although_the_reference_starts_fastest(project):
    report = "{'score': (1 + x) * (1 - (0.5 + 0.45 * x) ** n)}"
    run = searched(project, report, [0, 0.5, 0.3, 0.6, 0.9], reports=60)
    assert run.best()["params"] == {"x": 0.9}


def test_the_default_plateau_waits_for_the_last_drop_and_spares_the_leader(project):
    report = "{'score': x + (n > 60) - 0.5**n}"
    run = searched(project, report, [0.5, 0.4, 0.9], reports=120, search={"halving": False})
    assert [state for state, _ in endings(run)] == ["completed", "plateaued", "completed"]
    assert run.trial(1).score == pytest.approx(1.4)


def test_a_trial_whose_drop_is_later_than_the_references_waits_for_its_own(project):
    report = "{'score': 2 * (n > 100 * x) - x - 0.5**n}"
    run = searched(project, report, [0.3, 0.9], reports=120, search={"halving": False})
    assert run.trial(1).score == pytest.approx(1.1)


def test_a_plateau_key_decides_at_once_and_assumes_forty_reports(project):
    run = searched(project, "{'score': x + (n > 60)}", [0.5], reports=120, plateau=True)
    assert endings(run) == [("plateaued", 23)]


def test_code_that_never_ends_is_ended_once_it_has_long_been_flat(project):
    run = searched(project, "{'score': x - 0.5**n}", [0.5, 0.4], reports=10**9, search={"halving": False})
    (first, long), (second, short) = endings(run)
    assert first == second == "plateaued"
    assert short < 40 < 200 < long < 250


def test_a_confirmation_trains_to_its_full_length(project):
    search = {"halving": False, "confirm": {"top": 2, "seeds": 1}}
    run = searched(project, "{'score': x - 0.5**n}", [0.5, 0.4], reports=60, search=search)
    assert endings(run)[1][0] == "plateaued"
    assert [len(retraining["scores"]) for retraining in run.status()["retrainings"]] == [60, 60]


def scheduled(project, schedule=None, own=None, **changes):
    search = {
        "task": "scheduled.py:Scheduled",
        "base": {"x": 0.5, "schedule": schedule, "own": own},
        "objective": {"metric": "score", "mode": "max"},
        "space": {"allocate|x": {"uniform": [0, 1]}},
        "runs": runs_of({"x": 0.9}, {"x": 0.1}),
        "loop": {"length": "40 epochs"},
        "search": {"method": "random", "trials": 2, "halving": False, "verify": False},
    }
    return endings(project.write(search, **changes).inline())[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "ending"),
    [
        ({"schedule": {"kind": "multistep", "milestones": ["20 epochs", "90 epochs"]}}, ("plateaued", 24)),
        ({"schedule": "cosine"}, ("completed", 40)),
        ({"own": "multistep"}, ("plateaued", 24)),
        ({"own": "lambda"}, ("plateaued", 24)),
    ],
)
def test_a_task_has_no_plateau_before_its_schedules_last_change(project, schedule, ending):
    assert scheduled(project, **schedule) == ending


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [{"schedule": {"warmup": "10 epochs"}}, {"own": "warm-up"}])
def test_a_task_is_not_judged_inside_its_warmup(project, schedule):
    assert scheduled(project, **schedule, search={"halving": True}, plateau=False) == ("pruned", 27)


@pytest.mark.slow
def test_a_function_that_is_running_at_tuner_stop_trains_on_when_the_search_resumes(project):
    def stop_at_the_first_score(event):
        if event["event"] == "evaluation" and not (project.run / "requests").exists():
            submit(open_store(project.run), Request(STOP))
            time.sleep(5)  # the longest that the driver goes without looking for requests

    project.write(QUICK, base={"rounds": 20}, runs=runs_of({"x": 0.1}), search={"method": "queue"})
    assert project.inline(spy=stop_at_the_first_score).trial(0).state == "paused"
    assert endings(project.inline()) == [("completed", 20)]


def test_a_poor_reference_makes_no_room_at_later_rungs(project):
    # Three of the trials reach the second rung on merit, so it has room for one. The reference would make it two.
    run = searched(project, "{'score': x}", [0, 0.9, 0.95, 0.5, 0.4, 0.3, 0.92], reports=27, plateau=False)
    assert endings(run)[-1] == ("pruned", 3)
