import pytest

from tests.search.simulated import simulate

EPOCHS = 27


def steady(_, config, epoch):
    return config["x"] - 1 / epoch


def slow_when_good(_, config, epoch):
    """The configs that end best are the worst for their first six epochs."""
    return config["x"] * (epoch - 6.5)


def trials_after(folder, score, *, past_sign=1, **search):
    rows = [f"{x / 10},{x % 3 / 2},{past_sign * x}" for x in range(11)]
    (folder / "past.csv").write_text("\n".join(["x,y,score", *rows]))
    search = {"method": "auto", "trials": None, "budget": "220 epochs", "learn_from": "past.csv"} | search
    return simulate(folder, score, 1, search=search, loop={"length": f"{EPOCHS} epochs"})["trials"]


def lengths(trials):
    return [len(trial["scores"]) for trial in trials]


def test_the_best_configs_of_the_past_train_on_although_they_start_last(tmp_path):
    base, *later = trials_after(tmp_path, slow_when_good)
    openers = [trial for trial in later if trial["config"]["x"] > 0.7][:2]
    assert all(trial["scores"][0] < base["scores"][0] for trial in openers)
    assert min(lengths(openers)) >= EPOCHS / 3
    assert max(lengths(openers)) == EPOCHS


def test_the_first_rung_is_passed_only_while_the_past_holds_up(tmp_path):
    assert min(lengths(trials_after(tmp_path, steady)[:15])) >= 3
    assert 1 in lengths(trials_after(tmp_path, steady, past_sign=-1)[:15])


def test_a_first_rung_that_the_file_sets_is_kept(tmp_path):
    assert 1 in lengths(trials_after(tmp_path, steady, halving={"first": "1 epoch"})[:15])


@pytest.mark.parametrize("budget", [35, 45])
def test_head_starts_leave_a_small_budget_enough_for_one_whole_training(tmp_path, budget):
    spent = lengths(trials_after(tmp_path, steady, past_sign=-1, budget=f"{budget} epochs"))
    assert max(spent) == EPOCHS
    assert sum(spent) <= budget
