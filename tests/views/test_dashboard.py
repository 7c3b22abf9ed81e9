from tests.views.conftest import unit_space
from tuner.cluster.dashboard import view as dashboard


def test_a_long_search_names_only_its_first_trials_and_its_leaders(simulated, monkeypatch):
    run = simulated(lambda number, config, epoch: -number, unit_space("x"), 30, method="random")
    leaders = [trial.number for trial in run.state.ranked()[:2]]
    assert len(dashboard.named_results(run.state, leaders)) == 30
    monkeypatch.setattr(dashboard, "MAX_NAMED_TRIALS", 3)
    assert [trial.number for trial in dashboard.named_results(run.state, leaders)] == [0, 1, 2, 29, 28]
