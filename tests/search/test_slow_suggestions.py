import threading

from tuner.methods.optuna.built_in import BuiltInSampler
from tuner.planning.trials import Trials


def test_during_its_first_slow_suggestion_tpe_leaves_no_worker_waiting(play, monkeypatch):
    tried = []
    released = threading.Event()
    suggest = BuiltInSampler.infer_relative_search_space

    def slow_from_the_eleventh(*arguments):
        assert len(tried) < 10 or released.wait(60)
        return suggest(*arguments)

    def score(_, config, __):
        tried.append(config["x"])
        if len(tried) == 20:
            released.set()
        return -abs(config["x"] - 0.8)

    monkeypatch.setattr(BuiltInSampler, "infer_relative_search_space", slow_from_the_eleventh)
    monkeypatch.setattr(Trials, "_may_wait", lambda *_: not 10 <= len(tried) < 20)  # as while other trials run
    search = {"method": "tpe", "trials": 24, "halving": False}
    play(score, 1, {"allocate|x": {"uniform": [0, 1]}}, search=search, loop={"length": "1 epoch"})
    assert len(set(tried)) == 24
    assert sum(abs(x - 0.8) for x in tried[10:20]) < sum(abs(x - 0.8) for x in tried[:10]) / 2
