"""A search on real Ray whose pool is resized while it runs. This file is also the program that runs the search."""

import json
import sys
from pathlib import Path

import pytest

TASK = """
import os, time
from pathlib import Path
import ray
from notes import note

def train(config):
    gpu = ray.get_runtime_context().get_assigned_resources()["GPU"]
    note("started", x=config["x"], gpu=gpu, pid=os.getpid())
    while not Path(config["gates"], str(config["x"])).exists():
        time.sleep(0.02)
    return {"score": config["x"]}
"""
# Once exactly these trials are running, the pool is resized so, and they may end.
SCRIPT = [({0}, {"gpu": 0.5}), ({1, 2}, {"max_workers": 1}), ({3}, {}), ({4}, {})]


@pytest.mark.slow
def test_the_number_and_the_share_of_workers_change_and_no_trial_is_lost(project):
    from tests.support import ray_cluster, runs_of

    (project.folder / "gated.py").write_text(TASK)
    gates = project.folder.parent / "gates"
    gates.mkdir()
    project.write(task="gated.py:train", base={"gates": str(gates)}, runs=runs_of(*({"x": x} for x in range(5))))
    with ray_cluster(num_cpus=2, num_gpus=1) as cluster:
        shown = project.call(sys.executable, __file__, cluster.address, gates)

    assert json.loads(shown.stdout.splitlines()[-1]) == [1, 2, 1, 1]
    started = sorted(project.notes("started"), key=lambda note: note["x"])
    assert [note["gpu"] for note in started] == [1, 0.5, 0.5, 0.5, 0.5]
    pids = [note["pid"] for note in started]
    assert len(set(pids[:3])) == 3 and pids[3] == pids[4] and pids[3] in pids[1:3]
    assert [(trial["state"], trial["score"]) for trial in project.status()["trials"]] == [
        ("completed", x) for x in range(5)
    ]


def run_the_search(address, gates):
    from tuner.cluster.executor import RayBackend
    from tuner.engine.driver import Driver
    from tuner.spec.search_file import load_search
    from tuner.views.terminal.progress import ProgressDisplay

    spec = load_search("search.yaml")
    backend = RayBackend(spec, address)
    sizes = []

    class Policy(ProgressDisplay):
        def refresh(self):
            running = {slot.attempt.number for slot in backend.pool.slots.values() if slot.attempt}
            if SCRIPT and running == SCRIPT[0][0]:
                sizes.append(len(backend.pool.slots))
                backend.pool.resize(**SCRIPT.pop(0)[1])
                for number in running:
                    Path(gates, str(number)).touch()

    Driver(spec, backend, Policy(), retry_failed=False).run()
    print(json.dumps(sizes))


if __name__ == "__main__":
    run_the_search(*sys.argv[1:])
