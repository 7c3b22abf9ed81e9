import pytest

from tuner.engine.simulation import SimulatedExecutor, play
from tuner.record.run import create_run
from tuner.spec.search_file import load_search
from tuner.storage.store import LocalStore
from tuner.views.results import open_run

UNIT = {"uniform": [0, 1]}


def unit_space(keys):
    return {f"allocate|{key}": UNIT for key in keys}


@pytest.fixture
def simulated(project, tmp_path):
    """Plays a search that minimizes `score(number, config, epoch)`, and returns it as a run."""
    create_run(LocalStore(str(tmp_path / "simulated")), "simulated")

    def simulated(score, space, trials=30, *, method="auto", seed=0, overrides=(), **changes):
        keys = [key.partition("|")[2] for key in space] + ["kind", "depth"]
        search = {"method": method, "trials": trials, "seed": seed} | changes.pop("search", {})
        settings = {"objective": {"metric": "loss", "mode": "min"} | changes.pop("objective", {})}
        settings |= {"base": dict.fromkeys(keys, 0.5), "loop": {"length": "12 epochs"}, "plateau": False} | changes
        spec = load_search(project.write(space=space, search=search, **settings).file, overrides)
        run = open_run(tmp_path / "simulated")
        run.state = play(spec, SimulatedExecutor(spec, score, 4))
        return run

    return simulated
