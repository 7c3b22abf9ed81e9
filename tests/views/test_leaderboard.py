import json
import re
from dataclasses import asdict

import pytest

import tuner
from tests.support import NOISY, runs_of
from tests.views.conftest import unit_space
from tests.views.test_importance import luck
from tuner.record.text import score_text, value_text
from tuner.record.values import as_json
from tuner.views.model.run import RunView
from tuner.views.terminal.leaderboard import status_lines, winner_lines


def status(run):
    return "\n".join(status_lines(run, top=40))


def falling(_, config, epoch):
    return config["x"] + 1 / epoch


def test_a_gain_is_shown_only_against_a_fully_trained_baseline(simulated):
    runs = [*runs_of(*({"x": x / 10} for x in range(4))), {"name": "baseline"}]
    limited = {"budget": "50 epochs", "halving": False}
    cut = status(simulated(falling, unit_space("x"), 8, method="random", runs=runs, search=limited))
    assert re.search(r"trial 4, is not fully trained \(paused at \d+%\), so the gain", cut)
    assert "against" not in cut
    whole = status(simulated(falling, unit_space("x"), 8, method="random", runs=runs))
    assert "-0.5 against the baseline, trial 4, which scored 0.58333." in whole
    assert re.search(r"4 baseline .* x=0.5\n", whole)


def test_a_tie_for_first_is_said(simulated):
    runs = runs_of(*({"x": x} for x in (0.9, 0.1, 0.2, 0.8, 0.3)))
    run = simulated(lambda _, config, epoch: round(config["x"]), {}, 5, method="queue", runs=runs, base={"x": 0})
    assert "3 trials tie for first: 1, 2 and 4." in status(run)


def test_no_trial_is_pruned_for_having_placed_first(simulated):
    for seed in range(4):
        run = simulated(lambda n, c, epoch: round(c["x"] + 0.2 * luck(n, epoch), 1), unit_space("x"), 12, seed=seed)
        reasons = [trial.reason for trial in run.state.trials.values() if trial.state == "pruned"]
        assert reasons and not any(reason.startswith("placed 1 of") for reason in reasons)


@pytest.mark.parametrize("columns", [60, 100])
def test_many_parameters_fit_the_terminal_and_what_is_left_out_is_counted(simulated, monkeypatch, columns):
    run = simulated(lambda *_: 1, unit_space(f"parameter_{index}" for index in range(14)), 5, method="random")
    assert status(run).count("parameter_") == 5 * 14
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = status_lines(run, top=5) + winner_lines(run)
    assert max(len(line) for line in lines if " it: " not in line) <= columns
    rows = [line for line in lines if line.endswith(" more")]
    assert [row.count("=") + int(row.split()[-2]) for row in rows] == [14] * 5
    assert "--csv" in status(run) and "".join(winner_lines(run)).count("parameter_") == 14


def test_large_numbers_are_written_out():
    assert score_text(123456.7, 143.2) == "123457 ± 143"
    assert (score_text(1, 99.7), value_text(20000.0), value_text(3e-5)) == ("1 ± 100", "20000", "3e-05")


def test_a_confirmation_is_shown_with_its_interval_its_gain_and_its_ties(simulated):
    def noisy(number, config, epoch):
        return max(config["x"], 0.6) + 0.01 * luck(number)

    runs = [{"name": "baseline", "allocate|x": 0.9}]
    run = simulated(noisy, unit_space("x"), 25, method="random", runs=runs, search={"confirm": True})
    confirmed = run.status()["trials"][run.winner().number]["confirmed"]
    low, high = confirmed["interval"]
    shown = status(run)
    assert f"3 fresh seeds: the mean loss is {confirmed['mean']:.5g} (95% interval {low:.4g} to {high:.4g})" in shown
    assert f"{-confirmed['gain']['mean']:.4g} (95% interval -0." in shown and "cannot be told apart" in shown
    assert f"loss {confirmed['mean']:.5g} on fresh seeds" in winner_lines(run)[0]


def test_the_front_and_the_trials_that_break_a_condition_are_marked(simulated):
    def metrics(_, config, epoch):
        return {"loss": 1 - config["x"] + config["y"], "size": 100 * config["x"]}

    objective = {"also": [{"metric": "size", "mode": "min"}], "subject_to": ["size < 70"]}
    run = simulated(metrics, unit_space("xy"), 20, method="random", objective=objective)
    trials = run.trials()
    assert list(trials["meets_conditions"]) == list(trials["size"] < 70)
    assert status(run).count("breaks size < 70") == (trials["size"] >= 70).sum() > 0
    assert status(run).count("on the front") == trials["on_front"].sum() == len(run.status()["front"]) > 1


@pytest.mark.slow
def test_a_run_opens_as_data_frames(project):
    project.write(NOISY, runs=[{"name": "baseline"}, {"allocate|raise_at": 1}], search={"trials": 3})
    run = tuner.run(project.file, address="inline")
    assert type(run) is type(tuner.open_run(project.run))
    trials = tuner.open_run(project.run).trials()
    assert (trials["number"][0], trials["score"][0]) == (run.best()["number"], run.best()["score"])
    assert trials.set_index("name")["lr"]["baseline"] == NOISY["base"]["lr"]
    assert trials["score"].isna().tolist() == [False, False, True]
    curve = run.curves().query("trial == 2")
    assert curve["loss"].tolist() == curve["score"].tolist() == run.trial(2).scores
    assert curve["epochs"].tolist() == [1, 2, 3, 4]


def test_the_view_model_is_json_and_agrees_with_the_released_formats(simulated):
    run = simulated(falling, unit_space("x"), 9, method="random", search={"confirm": True})
    view = RunView(run)
    parts = [view.winner, view.trials.details(run.winner()), view.summary, *view.advice]
    winner, details, *_ = json.loads(json.dumps([as_json(asdict(part)) for part in parts], allow_nan=False))
    assert winner == details["row"]
    assert (details["row"]["number"], details["config"]) == (run.best()["number"], run.best()["config"])
    assert [row.number for row in view.trials.ranked()] == run.trials()["number"].tolist()
