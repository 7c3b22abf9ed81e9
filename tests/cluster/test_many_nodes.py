"""Several Ray nodes on loopback, the Jobs API, and a local S3."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket

import boto3
import pytest

import tuner
from tests.support import COUNTING, NOISY, free_port, outcomes, ray_cluster, runs_of, wait_for
from tuner.errors import InputError
from tuner.storage import lock
from tuner.storage import store as storage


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
        search={"method": "random", "trials": 3, "halving": False},
        loop={"length": "24 epochs"},
        resources={"cpu": 0.25, "gpu": 0.5},
    )
    expected = outcomes(project.inline(("name", "alone"), ("base.sleep", 0)).status())
    (project.folder / ".steps").unlink()
    with ray_cluster(num_cpus=4, num_gpus=0) as cluster:
        cluster.add_node(num_cpus=0.25 * 4, num_gpus=1, object_store_memory=10**8)
        process = project.start_on(cluster, "resources.gpu=auto")
        with until_a_second_worker_trains(project):
            joined = cluster.add_node(num_cpus=1, num_gpus=1, object_store_memory=10**8)
        cluster.remove_node(joined, allow_graceful=False)
        assert "its worker was lost" in project.finish(process).stderr
        assert outcomes(project.status()) == expected

        (project.folder / ".steps").unlink()
        process = project.start_on(cluster, "--name", "packed", "search.trials=2")
        with until_a_second_worker_trains(project):
            pass
        project.finish(process)
        assert len({step["pid"] for step in project.notes("steps")}) == 2
        error = project.tune(cluster, "--name", "large", "resources.gpu=2", code=2).stderr
        assert "asks for 0.25 CPU and 2 GPU" in error and "1 node with 1 CPU and 1 GPU" in error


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


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_an_unreachable_address_or_a_wrong_token(project, cluster, scheme):
    project.write(COUNTING, runs=[{}])
    nowhere = f"{scheme}127.0.0.1:{free_port()}"
    assert "cannot reach" in project.call("tune-run", "search.yaml", "--address", nowhere, code=2).stderr
    address = scheme + (cluster.webui_url if scheme else cluster.address)
    error = project.call(
        "tune-run", "search.yaml", code=2, env={"RAY_ADDRESS": address, "RAY_AUTH_TOKEN": "0" * 64}
    ).stderr
    assert "refused the token" in error and len(error.splitlines()) == 1


def test_a_submitted_job_needs_nothing_of_the_submitters_folder(project, cluster, tmp_path):
    library = tmp_path / "library"
    library.mkdir()
    (library / "__init__.py").write_text("BONUS = 10")
    (project.folder / "shipped.py").write_text(
        "import os\nimport library\n"
        "def train(config):\n"
        "    return {'score': config['x'] + library.BONUS + len(os.environ['TOKEN'])}\n"
    )
    environment = {"packages": ["../library"], "variables": {"TOKEN": "hunter2-secret"}}
    runs = runs_of({"x": 1}, {"x": 2})
    project.write(COUNTING, task="shipped.py:train", runs=runs, environment=environment, search={"concurrency": 1})
    process = project.start(
        "tune-run", "search.yaml", "--address", f"http://{cluster.webui_url}", "--storage", tmp_path / "shared"
    )
    assert "Submitted the job project-" in (process.stdout.readline() or process.stderr.read())
    shutil.rmtree(project.folder)
    shutil.rmtree(library)
    assert re.search(r"trial +score +state +trained +values\n1 +26 +completed", project.finish(process).stdout)
    run = tuner.open_run(tmp_path / "shared" / "project")
    assert run.best()["score"] == 26
    assert "torch" in run.state.drivers[0].packages
    unpacked = tmp_path / "shared" / "unpacked"
    shutil.unpack_archive(next((tmp_path / "shared").rglob("*.zip")), unpacked)
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "shared").rglob("*") if file.is_file())


def test_a_detached_job_saves_when_it_is_stopped_and_a_job_passes_on_its_exit_code(project, cluster):
    project.write(NOISY, base={"sleep": 0.2}, search={"trials": 1}, loop={"length": "50 epochs"})
    address = f"http://{cluster.webui_url}"
    job = re.search(
        r"ray job stop (\S+)", project.call("tune-run", "search.yaml", "--address", address, "--detach").stdout
    )[1]
    project.wait_for_scores(1)
    project.call("ray", "job", "stop", job, "--address", address)
    wait_for(lambda: project.status()["state"] == "interrupted")
    assert list(project.run.glob("trials/0000/checkpoint-*/state.pt"))
    assert (
        "was 0.2, is now 0"
        in project.call("tune-run", "search.yaml", "base.sleep=0", "--address", address, code=2).stdout
    )


@pytest.fixture(scope="module")
def bucket():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "{}:{}".format(*server.get_host_and_port())
    boto3.client("s3", endpoint_url=f"http://{endpoint}").create_bucket(Bucket="bucket")
    yield f"s3://bucket/runs?endpoint_override={endpoint}&scheme=http&region=us-east-1"
    server.stop()


def test_a_search_on_s3_is_killed_goes_on_and_loads_anywhere(project, cluster, bucket, tmp_path, monkeypatch):
    project.write(
        NOISY,
        base={"sleep": 0.15},
        search={"trials": 2, "concurrency": 1},
        loop={"checkpoint_every": "8 steps"},
        keep={"best": 1},
    )
    expected = outcomes(project.inline(("name", "alone"), ("base.sleep", 0)).status())
    location = storage.joined(bucket, "project")
    store = storage.open_store(location)
    process = project.start_on(cluster, "--storage", bucket)
    wait_for(lambda: store.size("run.json") and len(tuner.open_run(store).state.trials) > 1)
    assert tuner.open_run(store).phase == "running"
    process.send_signal(signal.SIGKILL)
    process.wait()
    project.inline(("storage", bucket))

    assert outcomes(project.json("status", location)) == expected
    assert [path for path in store.sizes("trials") if path.endswith(".pt")] == [
        tuner.open_run(store).weights(tuner.open_run(store).winner()).path
    ]
    shutil.rmtree(project.folder)
    monkeypatch.chdir(tmp_path)
    task = tuner.load_best(location)
    assert task.evaluate(task.trial)["loss"] == tuner.open_run(store).best()["score"]


@pytest.mark.slow
def test_a_lease_refuses_while_it_is_renewed_and_yields_once_it_expires(bucket, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2)
    monkeypatch.setattr(lock, "RENEW_EVERY", 0.2)
    store = storage.open_store(storage.joined(bucket, "leased"))
    first, second = lock.Lease(store), lock.Lease(store)
    first.acquire(print)
    with pytest.raises(InputError, match="another driver"):
        second.acquire(print)
    abandoned = json.loads(store.read("lock")) | {"host": "elsewhere"}
    first.release()
    store.write("lock", json.dumps(abandoned).encode())
    second.acquire(print)
    store.write("lock", json.dumps(abandoned).encode())
    wait_for(lambda: store.write("lock", json.dumps(abandoned).encode()) or second.lost, 10)
    second.release()


def test_a_passing_storage_error_is_retried(bucket, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_PAUSES", (0, 0, 0))
    store = storage.open_store(storage.joined(bucket, "flaky"))
    store.write("file", b"first")

    class Flaky:
        failures, real = 2, store._files

        def __getattr__(self, name):
            self.failures -= 1
            if self.failures >= 0:
                raise OSError("SlowDown")
            return getattr(self.real, name)

    store._files = Flaky()
    store.write("file", b"second")
    assert store.read("file") == b"second"
    store._files.failures = 9
    with pytest.raises(tuner.SearchFailed, match="SlowDown"):
        store.read("file")


def test_a_job_that_the_cluster_does_not_take_is_one_line(project, cluster, monkeypatch):
    from ray.job_submission import JobSubmissionClient

    def refuse(*arguments, **options):  # what Ray raises once it has waited in vain for a job agent
        raise RuntimeError("Request failed with status code 500: Traceback:\n  File 'x'\nNo available agent.\n.")

    monkeypatch.setattr(JobSubmissionClient, "submit_job", refuse)
    with pytest.raises(tuner.SearchFailed, match=r"^The cluster .* did not take the job: No available agent\. Check"):
        tuner.run(project.write(runs=[{}]).file, address=f"http://{cluster.webui_url}")
