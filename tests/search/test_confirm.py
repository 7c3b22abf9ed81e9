import math
import random

import pytest

import tuner
from tests.search.simulated import simulate
from tests.support import SCRIPTED, merged, runs_of

LUCKY = merged(
    SCRIPTED,
    {
        "task": "lucky.py:Lucky",
        "base": {"luck": [0, 0, 0.5, 0], "size": 1},  # trial 2 is lucky in the search, and only there
        "runs": runs_of({"x": 0.1}, {"x": 0.6}, {"x": 0.4}, {"x": 0.2}),
        "keep": {"best": 1},
    },
)
CONFIRM = ("search.confirm", {"top": 2, "seeds": 2})


def scripted(folder, first, again, **changes):
    """Trial i scores first[i] in the search, and again[i] on the fresh seeds."""
    left = [iter(scores) for scores in again]

    def score(number, config, epoch):
        return first[number] if number < len(first) else next(left[config["x"]])

    search = {"method": "queue", "confirm": {"top": 2}}
    return simulate(folder, score, 1, runs=runs_of(*({"x": x} for x in range(len(first)))), search=search, **changes)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_mean_wins_with_its_interval_and_its_gain(tmp_path, sign):
    first = [sign * score for score in (1, 9, 7, 2)]
    again = [[sign * score for score in scores] for scores in ([1, 2, 3], [3, 4, 5.1], [5, 6, 7], [])]
    result = scripted(tmp_path, first, again, objective={"mode": "max" if sign > 0 else "min"})
    confirmed = result["best"]["confirmed"]
    margin = 4.302653 / math.sqrt(3)
    assert (result["best"]["number"], confirmed["mean"], confirmed["scores"]) == (2, 6 * sign, again[2])
    assert confirmed["interval"] == pytest.approx([6 * sign - margin, 6 * sign + margin])
    assert confirmed["gain"] == {"mean": 4, "interval": [4, 4]}
    assert confirmed["tied_with"] == []
    assert len(result["trials"]) == 4
    assert [(retraining["confirms"], retraining["seed"]) for retraining in result["retrainings"]] == [
        (number, seed) for seed in confirmed["seeds"] for number in (1, 2, 0)
    ]


def test_code_that_fixes_its_own_seed_gets_no_interval_and_beats_nobody(tmp_path):
    result = scripted(tmp_path, [0.1, 0.9, 0.7], [[0.1] * 3, [0.9] * 3, [0.7] * 3])
    confirmed = result["best"]["confirmed"]
    assert (confirmed["interval"], confirmed["gain"]["interval"]) == (None, None)
    assert confirmed["tied_with"] == [2, 0]


def test_leaders_that_cannot_be_told_apart_are_named(tmp_path):
    best = scripted(tmp_path, [0, 9, 8], [[0, 0, 0.1], [5, 6, 5], [6, 5, 5.5]])["best"]
    assert (best["number"], best["confirmed"]["tied_with"]) == (2, [1])


def test_a_crash_on_a_fresh_seed_outweighs_the_mean(tmp_path):
    result = scripted(tmp_path, [0, 9, 8], [[0, 0, 0], [9, math.nan, 9], [5, 5, 5]])
    assert result["best"]["number"] == 2
    assert result["trials"][1]["confirmed"]["scores"] == [9, None, 9]


def test_if_every_retraining_crashes_the_searchs_ranking_stands(tmp_path):
    assert scripted(tmp_path, [0, 9, 8], [[math.nan] * 3] * 3)["best"]["number"] == 1


@pytest.mark.parametrize("method", ["auto", "random"])
@pytest.mark.parametrize("limit", [{"budget": "300 epochs"}, {"timeout": "75 s"}])
def test_a_limit_keeps_room_for_the_retrainings_which_are_never_pruned(tmp_path, method, limit):
    rng, epochs = random.Random(0), []

    def score(number, config, epoch):
        epochs.append(number)
        return config["x"] * epoch + rng.gauss(0, 0.1)

    search = {"method": method, "trials": None, "confirm": True, **limit}
    result = simulate(tmp_path, score, search=search, loop={"length": "9 epochs"}, runs=runs_of({"x": 0}))
    assert [len(retraining["scores"]) for retraining in result["retrainings"]] == [9] * 12
    assert 270 <= len(epochs) <= 305


def test_each_seed_gets_every_fold(tmp_path):
    search = {"confirm": {"top": 1, "seeds": 2}}
    result = simulate(tmp_path, lambda _, config, epoch: config["x"], search=search, repeats={"folds": 3})
    assert [len(retraining["repeats"]) for retraining in result["retrainings"]] == [3, 3]


@pytest.mark.slow
def test_confirming_a_finished_run_finds_a_winner_whose_weights_were_deleted(project):
    assert project.write(LUCKY).inline().best()["number"] == 2
    run = project.inline(CONFIRM)
    best = run.best()
    assert (best["number"], best["final"]) == (1, {"score": 1000})
    assert best["confirmed"]["gain"]["mean"] == pytest.approx(0.5)
    task = tuner.load_best(run)
    assert task.evaluate(task.trial)["score"] == best["score"] == max(best["confirmed"]["scores"])
    assert task.trial.number == best["weights_from"]
    assert len(project.saved_files()) == 2  # the winner's, and those of the best score in the search

    setups = len(project.notes("setups"))
    project.inline(CONFIRM)
    assert len(project.notes("setups")) == setups
    more = project.inline(("search.confirm", {"top": 2, "seeds": 3})).best()["confirmed"]["scores"]
    assert (more[:2], len(project.notes("setups"))) == (best["confirmed"]["scores"], setups + 3)


@pytest.mark.slow
def test_a_confirmation_cut_again_and_again_ends_alike_and_always_has_weights(project):
    project.write(LUCKY, search={"confirm": CONFIRM[1]}, keep={"disk": "1 B"}, loop={"checkpoint_every": "2 steps"})
    expected = project.inline(("name", "alone")).best()["confirmed"]
    cuts = 0
    while project.crash_inline(lambda event: event["event"] == "checkpoint" and event["trial"] >= 4):
        cuts += 1
        assert project.run.joinpath(tuner.open_run(project.run).best()["checkpoint"]).exists()
    assert cuts >= 6
    assert tuner.open_run(project.run).best()["confirmed"] == expected
    assert tuner.load_best(project.run).config["x"] == 0.6


@pytest.mark.slow
def test_a_later_and_better_trial_is_confirmed_in_its_turn(project):
    project.write(LUCKY, search={"confirm": CONFIRM[1]}).inline()
    runs = ("runs", [*LUCKY["runs"], *runs_of({"x": 0.95})])
    assert "confirmed" not in project.inline(runs, ("search.confirm", False)).best()
    run = project.inline(runs)
    assert (run.best()["params"], len(run.best()["confirmed"]["scores"])) == ({"x": 0.95}, 2)
    assert len(run.state.retrainings) == 8


@pytest.mark.slow
def test_a_command_is_confirmed_on_the_seeds_in_its_environment(project):
    (project.folder / "seeded.sh").write_text('echo "score=$TUNER_SEED size=$1"\n')
    search = {"method": "grid", "confirm": {"top": 1, "seeds": 2}}
    objective = {"metric": "score", "mode": "max", "subject_to": "size < 2"}
    project.write({"command": "sh seeded.sh ${x}", "space": {"allocate|x": [2, 1]}}, search=search, objective=objective)
    best = project.inline().best()
    assert (best["params"], best["confirmed"]["scores"]) == ({"x": 1}, best["confirmed"]["seeds"])
