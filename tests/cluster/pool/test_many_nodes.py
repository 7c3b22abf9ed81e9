"""Several Ray nodes on loopback."""

import contextlib
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from tests.support import COUNTING, outcomes, ray_cluster, runs_of, wait_for


@contextlib.contextmanager
def until_a_second_worker_trains(project):
    """Suspends the first worker, which could otherwise finish the search before a second has started."""
    first = wait_for(lambda: project.notes("steps"))[0]["pid"]
    os.kill(first, signal.SIGSTOP)
    try:
        yield
        wait_for(lambda: any(step["pid"] != first and step["step"] > 5 for step in project.notes("steps")))
    finally:
        os.kill(first, signal.SIGCONT)


@pytest.mark.slow
def test_a_node_that_joins_gets_trials_and_one_that_dies_loses_none(project):
    project.write(
        COUNTING,
        base={"sleep": 0.2},
        space={"allocate|x": {"uniform": [0, 1]}},
        search={"method": "random", "trials": 2, "halving": False},
        loop={"length": "24 epochs"},
        resources={"cpu": 0.25},
    )
    expected = outcomes(project.inline(("name", "alone"), ("base.sleep", 0), ("resources.gpu", 0)).status())
    (project.folder / ".steps").unlink()
    with ray_cluster(num_cpus=1, num_gpus=1) as cluster:
        process = project.start_on(cluster, "resources.gpu=auto")
        with until_a_second_worker_trains(project):
            joined = cluster.add_node(num_cpus=1, num_gpus=1, object_store_memory=10**8)
        cluster.remove_node(joined, allow_graceful=False)
        assert "its worker was lost" in project.finish(process).stderr
        assert outcomes(project.status()) == expected
        logs = [log.read_text() for log in Path(cluster.head_node.get_logs_dir_path()).glob("worker-*.out")]
        assert any(":actor_name:" in log for log in logs)
        assert not any(":actor_name:Leaderboard" in log for log in logs)  # there is no dashboard to show it

        error = project.write(COUNTING, name="large", runs=[{}], resources={"gpu": 2}).tune(cluster, code=2).stderr
    # Ray may not have noticed yet that the second node has died.
    refusal = "resources: a trial asks for 1 CPU and 2 GPU, and the cluster has (1 node|2 nodes) with 1 CPU and 1 GPU"
    assert re.search(rf"search.yaml:\d+: {refusal}", error)
    assert not project.run.with_name("large").exists()


def add_node_without(cluster, module, folder, monkeypatch):
    """Adds a node on which importing the module fails."""
    (folder / module).mkdir()
    (folder / module / f"{module}.py").write_text(f"raise ModuleNotFoundError('No module named {module}')")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder / module), prepend=os.pathsep)
        return cluster.add_node(num_cpus=1, object_store_memory=10**8)


@pytest.mark.slow
def test_nodes_that_cannot_import_are_named_and_left_out(project, tmp_path, monkeypatch):
    # Without torch a worker can still say what is wrong. Without pandas, Ray cannot even make the Trainable.
    runs = runs_of({"x": 1}, {"x": 2}, {"x": 3})
    project.write(runs=runs, base={"sleep": 0.1}, loop={"length": "500 epochs"}, plateau=False)
    with ray_cluster(num_cpus=1) as cluster:
        for module in ("torch", "pandas"):
            add_node_without(cluster, module, tmp_path, monkeypatch)
        process = project.start_on(cluster)
        warnings = (line for line in process.stderr if "gets no trials" in line or line.startswith("error"))
        named = next(warnings) + next(warnings)
        assert "No module named torch" in named and "import ray.tune" in named
        assert named.count(f"warning: The node {socket.gethostname()} gets no trials") == 2
        project.wait_for_scores(1)
        process.terminate()
        project.finish(process, 143)
    assert [trial["state"] for trial in project.status()["trials"]] == ["paused"]
    assert project.status()["state"] == "interrupted"
    assert list(project.run.glob("trials/0000/checkpoint-*/state.pt"))


def test_a_node_that_cannot_see_the_storage_says_so_before_training(project, cluster):
    # /proc/self/cwd is another folder in every process, as a path that is not shared is on every node.
    project.write(COUNTING, runs=[{}], resources={"cpu": 4})
    assert "cannot see the storage" in project.tune(cluster, "--storage", "/proc/self/cwd/runs", code=1).stderr
    assert project.notes("starts") == []
