import pytest

from tests.search.simulated import simulate

EPOCHS = 27


def steady(_, config, epoch):
    return config["x"] - 1 / epoch


def trials_after(folder, score, *, past_sign=1, **search):
    rows = [f"{x / 10},{x % 3 / 2},{past_sign * x}" for x in range(11)]
    (folder / "past.csv").write_text("\n".join(["x,y,score", *rows]))
    search = {"method": "auto", "trials": None, "budget": "220 epochs", "learn_from": "past.csv"} | search
    return simulate(folder, score, 1, search=search, loop={"length": f"{EPOCHS} epochs"})["trials"]


def lengths(trials):
    return [len(trial["scores"]) for trial in trials]


def test_the_first_config_from_the_past_trains_on_although_it_trails(tmp_path):
    def slow_opener(number, config, epoch):
        return steady(number, config, epoch) - (number == 1 and epoch < 5)

    result = trials_after(tmp_path, slow_opener, budget="500 epochs")
    assert result[1]["scores"][0] < result[0]["scores"][0]
    assert len(result[1]["scores"]) == EPOCHS


def test_a_misleading_past_gets_no_head_start(tmp_path):
    _, opener, *_ = trials_after(tmp_path, steady, past_sign=-1, budget="500 epochs")
    assert opener["config"]["x"] < 0.1
    assert len(opener["scores"]) <= 3


def test_the_first_rung_is_passed_only_while_the_past_holds_up(tmp_path):
    assert min(lengths(trials_after(tmp_path, steady)[:15])) >= 3
    assert 1 in lengths(trials_after(tmp_path, steady, past_sign=-1)[:15])


def test_a_first_rung_that_the_file_sets_is_kept(tmp_path):
    def poor_third(number, config, epoch):
        return steady(number, config, epoch) - (number == 2)

    assert 1 in lengths(trials_after(tmp_path, poor_third, halving={"first": "1 epoch"})[:15])


@pytest.mark.parametrize("budget", [35, 45])
def test_head_starts_leave_a_small_budget_enough_for_one_whole_training(tmp_path, budget):
    spent = lengths(trials_after(tmp_path, steady, budget=f"{budget} epochs"))
    assert max(spent) == EPOCHS
    assert sum(spent) <= budget
