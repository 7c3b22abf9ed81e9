"""Real signals and real deaths, on one shared cluster."""

import os
import resource
import signal

import tuner
from tests.support import COUNTING, NOISY, outcomes, runs_of, wait_for


def test_trials_share_an_actor_and_nothing_else(project, cluster):
    runs = runs_of({"fault": "memory"}, {"fault": "leak"}, {"fault": "raise"}, {"fault": "exit"}, {"x": 0.9})
    project.write(runs=runs, search={"concurrency": 1}, resources={"cpu": 2}, loop={"seed": 3}).tune(cluster)
    setups = project.notes("setups")
    assert len(setups) == 5
    assert {(seen["pid"], seen["dtype"], seen["leak"], seen["draw"], seen["threads"]) for seen in setups} == {
        (setups[0]["pid"], "torch.float32", None, setups[0]["draw"], 2)
    }
    trials = project.status()["trials"]
    assert [trial["state"] for trial in trials[2:]] == ["failed", "failed", "completed"]
    assert trials[0]["reason"].startswith("out of memory")
    assert str(project.folder / "scripted.py") in trials[2]["traceback"]
    assert (project.run / "trials/0004/output.log").read_text() == "setting up trial 4\n"


def test_a_search_that_cannot_work_stops_early_and_says_why_once(project, cluster):
    project.write(
        COUNTING,
        base={"fault": "raise an error"},
        space={"allocate|x": {"uniform": [0, 1]}},
        search={"method": "auto", "trials": 100, "concurrency": 1},
    )
    shown = project.tune(cluster, code=1)
    assert (shown.stdout + shown.stderr).count("ValueError: an ordinary error") == 1
    assert (project.status()["state"], len(project.status()["trials"])) == ("failed", 5)


def test_ctrl_c_saves_and_no_step_is_trained_twice(project, cluster):
    project.write(NOISY, base={"sleep": 0.1}, search={"trials": 2, "concurrency": 1})
    process = project.start_on(cluster)
    project.wait_for_scores(1)
    process.send_signal(signal.SIGINT)
    assert "To go on" in project.finish(process, 130).stderr
    assert project.status()["state"] == "interrupted"
    resumed = project.inline().status()
    assert [step["step"] for step in project.notes("steps")] == [*range(24)] * 2
    assert outcomes(resumed) == outcomes(project.inline(("name", "alone"), ("base.sleep", 0)).status())


def test_a_second_driver_is_refused_and_a_second_ctrl_c_leaves_at_once(project, cluster):
    process = project.write(COUNTING, base={"fault_step": 1}, runs=runs_of({"fault": "hang"})).start_on(cluster)
    project.wait_for_scores(1)
    wait_for(lambda: len(project.notes("steps")) == 2)
    assert "another driver is already running" in project.tune(cluster, code=2).stderr
    process.send_signal(signal.SIGINT)
    assert any("Ctrl-C again" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    project.finish(process, 130)
    assert outcomes(project.status()) == [({"fault": "hang"}, "paused", [0.51])]


def test_a_terminated_worker_saves_a_killed_ones_trial_resumes_and_edits_change_nothing(project, cluster):
    search = {"search": {"method": "queue", "concurrency": 1}, "loop": {"checkpoint_every": "4 steps"}}
    project.write(NOISY, runs=runs_of({}, {"die_at": 99}), **search)  # a step that never comes
    expected = project.inline(("name", "alone")).status()["trials"]
    (project.folder / ".steps").unlink()
    project.write(NOISY, runs=runs_of({"sleep": 0.15}, {"die_at": 10}), **search)
    process = project.start_on(cluster, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    os.kill(wait_for(lambda: project.notes("steps"))[0]["pid"], signal.SIGTERM)
    (project.folder / "noisy.py").write_text("raise ImportError('edited')")
    process.send_signal(signal.SIGHUP)  # which it was started to ignore, as under nohup
    assert "its worker was lost" in project.finish(process).stderr

    trials = project.status()["trials"]
    assert [trial["state"] for trial in trials] == ["completed"] * 2
    assert [trial["scores"] for trial in trials] == [trial["scores"] for trial in expected]
    terminated, killed = ([step for step in project.notes("steps") if step["trial"] == number] for number in (0, 1))
    assert [step["step"] for step in terminated] == [*range(24)]
    assert len({step["pid"] for step in terminated}) == len({step["pid"] for step in killed}) == 2


def test_deaths_are_bounded_and_a_hung_trial_meets_its_limit(project, cluster):
    runs = runs_of({"fault": "die"}, {"fault": "hang", "fault_step": 1}, {})
    project.write(COUNTING, runs=runs, search={"trial_timeout": "2 s", "concurrency": 2}).tune(cluster)
    dies, hangs, works = project.status()["trials"]
    assert (dies["state"], hangs["state"], works["state"]) == ("failed", "failed", "completed")
    assert "died 4 times" in dies["reason"] and "time limit" in hangs["reason"]
    assert "in hang" in (project.run / "trials/0001/output.log").read_text()


def test_a_ledger_that_cannot_grow_stops_the_search_with_its_state_intact(project, cluster):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, resource.RLIM_INFINITY))

    runs = runs_of(*({"x": x} for x in range(20)))
    project.write(COUNTING, base={"padding": "x" * 492_000}, runs=runs, search={"concurrency": 1})
    shown = project.tune(cluster, code=1, preexec_fn=limit_file_size)
    assert "Cannot write" in shown.stderr and "Traceback" not in shown.stderr
    assert 0 < len(project.status()["trials"]) < 20
    assert outcomes(project.inline().status()) == outcomes(project.inline(("name", "alone")).status())


def test_a_disk_too_full_for_a_checkpoint_pauses_instead_of_failing_the_trial(project):
    project.write(NOISY, search={"trials": 1}, loop={"checkpoint_every": "4 steps"})
    doomed = project.run / "trials/0000/checkpoint-0.1-12/state.pt"

    def fill_the_disk(event):
        if event["event"] == "model":
            doomed.parent.mkdir(parents=True)
            doomed.symlink_to("/dev/full")

    status = project.inline(spy=fill_the_disk).status()
    assert (status["state"], status["trials"][0]["state"]) == ("failed", "paused") and "disk is full" in status[
        "reason"
    ]
    assert outcomes(project.inline().status()) == outcomes(project.inline(("name", "alone")).status())


def test_the_timeout_saves_what_is_running_and_auto_resumes_on_real_actors(project, cluster):
    project.write(
        NOISY,
        base={"sleep": 0.01},
        search={"method": "auto", "halving": True, "trials": None, "timeout": "6 s", "concurrency": 2},
        loop={"length": "9 epochs"},
    )
    assert "reached the timeout of 6 s" in project.tune(cluster).stdout
    steps = [(step["trial"], step["step"]) for step in project.notes("steps")]
    assert len(steps) == len(set(steps))
    task = tuner.load_best(project.run)
    assert task.evaluate(task.trial)["loss"] == project.json("best", project.run)["score"]
    assert "running" not in [trial["state"] for trial in project.status()["trials"]]
