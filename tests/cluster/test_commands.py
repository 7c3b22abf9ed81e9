"""Commands on real Ray: kills, GPUs and an object store."""

import json

import psutil

import tuner
from tests.runners.command.test_searches import COMMAND, seen_by
from tests.support import runs_of, wait_for

HANGING = COMMAND["command"] + " --child --hang-above 0"


def wait_until_gone(pids):
    wait_for(lambda: not any(map(psutil.pid_exists, pids)))


def test_kill_9_of_a_worker_or_the_driver_leaves_no_process_and_loses_no_trial(project, cluster):
    project.write(COMMAND, command=HANGING, search={"concurrency": 1})
    driver = project.start_on(cluster)
    project.wait_for_scores(1)
    first = seen_by(project)["pids"]
    script = psutil.Process(first[0])
    script.parent().kill()
    wait_until_gone(first)

    wait_for(lambda: len([file for file in project.run.glob("trials/0000/*/seen.json") if file.stat().st_size]) == 2)
    driver.kill()
    wait_until_gone(seen_by(project)["pids"])

    (project.folder / "released").touch()
    (trial,) = project.inline().status()["trials"]
    assert (trial["state"], trial["scores"]) == ("completed", [2, 1.5, 1 + 1 / 3])


def test_each_command_sees_its_own_gpu_and_an_interruption_stops_them_all(project, cluster):
    project.write(COMMAND, command=HANGING, runs=runs_of({"x": 1}, {"x": 2}))
    node = cluster.add_node(num_cpus=2, num_gpus=2, object_store_memory=10**8)
    try:
        driver = project.start_on(cluster)
        project.wait_for_scores(2)
        driver.terminate()
        project.finish(driver, 143)
        seen = [seen_by(project, number) for number in range(2)]
        assert not any(psutil.pid_exists(pid) for script in seen for pid in script["pids"])
    finally:
        cluster.remove_node(node)
    assert {script["CUDA_VISIBLE_DEVICES"] for script in seen} == {"0", "1"}
    assert [trial["state"] for trial in project.status()["trials"]] == ["paused", "paused"]


def test_on_an_object_store_a_trials_folder_is_uploaded(project, s3):
    run = project.write(COMMAND, storage=s3).inline()
    assert run.store.read("trials/0000/files/model") == b"1.0"
    assert (tuner.load_best(run) / "model").read_text() == "1.0"
    assert json.loads(run.store.read("trials/0000/inputs/args.json")) == {"x": 1}
