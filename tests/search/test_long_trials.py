import tuner
from tests.support import NOISY
from tuner.core.objective import RunningScore


def test_auto_looks_at_each_evaluation_a_fixed_number_of_times(project, monkeypatch):
    comparisons = []
    add = RunningScore.add
    monkeypatch.setattr(RunningScore, "add", lambda *given, **named: comparisons.append(1) or add(*given, **named))
    project.write(NOISY, search={"method": "auto", "trials": 1, "halving": True}, loop={"length": "4000 epochs"})
    result = tuner.simulate(project.file, lambda number, config, evaluation: 1 / evaluation)
    assert len(result["best"]["scores"]) == 4000
    assert 4000 <= len(comparisons) <= 6 * 4000
