"""Signals to many processes at once, and a Ray that dies or never starts."""

import fcntl
import os
import pty
import signal
import termios
from contextlib import suppress

import psutil
import pytest

from tests.support import COUNTING, NOISY, QUIET_TUNE_RUN, is_alive, outcomes, ray_cluster, runs_of, wait_for

EMBEDDED = (*QUIET_TUNE_RUN, "search.yaml", "--no-dashboard")


def family_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def named(process, name):
    for child in family_of(process):
        with suppress(psutil.Error):
            if child.name() == name:
                return child
    return None


def write_slow_search(project, **base):
    """Writes a search whose trial trains until the test stops it, and saves only when told to."""
    loop = {"length": "400 epochs", "checkpoint_every": "1000 epochs"}
    project.write(NOISY, base={"sleep": 0.1, **base}, search={"trials": 1}, loop=loop)


def assert_saved_and_gone(project, family):
    last_step = project.notes("steps")[-1]["step"]
    assert project.status()["state"] == "interrupted"
    assert [path.parent.name.rpartition("-")[2] for path in project.run.glob("trials/0000/checkpoint-*/state.pt")] == [
        str(last_step + 1)
    ]
    wait_for(lambda: not any(map(is_alive, family)), 15)


@pytest.mark.slow
def test_sigterm_to_every_process_saves_under_a_long_tmpdir(project, tmp_path):
    folder = tmp_path / ("long" * 25)
    folder.mkdir()
    write_slow_search(project, loader_workers=1, sleep=0.5)
    process = project.start(*EMBEDDED, env={"TMPDIR": str(folder), "RAY_TMPDIR": str(folder)})
    wait_for(lambda: len(project.notes("steps")) >= 2 or process.poll())
    family = family_of(process)
    for member in [psutil.Process(process.pid), *family]:  # as systemd and Slurm do
        with suppress(psutil.Error):
            member.terminate()
    assert project.finish(process, 143).stderr.startswith("Interrupted. To go on")
    assert_saved_and_gone(project, family)
    assert list(folder.glob("ray/session_*"))


@pytest.mark.slow
def test_closing_the_terminal_saves_every_rank(project):
    write_slow_search(project)
    window, terminal = pty.openpty()
    process = project.start(
        *EMBEDDED,
        "resources.workers=2",
        "resources.cpu=0.5",
        env={"TERM": "xterm"},
        stdout=terminal,
        stderr=terminal,
        preexec_fn=lambda: fcntl.ioctl(1, termios.TIOCSCTTY, 0),
    )
    os.close(terminal)
    while not project.notes("steps"):
        os.read(window, 1 << 16)
    family = family_of(process)
    os.close(window)
    os.killpg(process.pid, signal.SIGHUP)  # as the shell passes it on
    project.finish(process, 129)
    assert_saved_and_gone(project, family)


@pytest.mark.parametrize(("victim", "name"), [("gcs_server", "Ray's head"), ("raylet", "The driver's Ray node")])
@pytest.mark.slow
def test_when_ray_dies_the_search_says_so_in_one_line(project, victim, name):
    project.write(COUNTING, runs=[{}], base={"sleep": 0.5}, loop={"length": "2000 epochs"})
    process = project.start(*EMBEDDED)
    project.wait_for_scores(1)
    family = family_of(process)
    named(process, victim).kill()
    lines = [line for line in project.finish(process, 1).stderr.splitlines() if not line.startswith("warning:")]
    assert len(lines) == 1 and lines[0].startswith(f"error: {name} at 127.0.0.1:"), lines
    status = project.status()
    assert (status["state"], status["trials"][0]["state"]) == ("failed", "paused")
    wait_for(lambda: not any(map(is_alive, family)), 15)


@pytest.mark.slow
def test_a_start_that_times_out_is_tried_again(project):
    process = project.write(COUNTING, runs=[{}]).start(*EMBEDDED)
    raylet = wait_for(lambda: named(process, "raylet"))
    raylet.suspend()
    project.finish(process)
    assert not is_alive(raylet) and project.status()["state"] == "completed"


@pytest.mark.slow
def test_a_start_that_keeps_failing_gives_one_line(project):
    project.write(COUNTING, runs=[{}])
    (line,) = project.call(*EMBEDDED, env={"RAY_TMPDIR": "/dev/null"}, code=1).stderr.splitlines()
    assert line.startswith("error: Ray could not start: ") and "/dev/null" in line
    assert not project.run.exists()


@pytest.mark.slow
def test_a_search_that_has_lost_its_only_node_ends_at_its_timeout(project):
    project.write(NOISY, base={"sleep": 0.05}, search={"trials": 1, "timeout": "25 s"}, loop={"length": "400 epochs"})
    with ray_cluster(num_cpus=0) as cluster:
        node = cluster.add_node(num_cpus=1, object_store_memory=10**8)
        process = project.start_on(cluster)
        project.wait_for_scores(1)
        cluster.remove_node(node, allow_graceful=False)
        shown = project.finish(process)
    assert "reached the timeout of 25 s" in shown.stdout and "No worker is left" in shown.stderr
    assert project.inline().best()["final"]


def test_an_error_in_the_driver_lets_trials_save(project, cluster):
    write_slow_search(project)
    script = (
        "import pathlib, sys, tuner\n"
        "from tuner.views.terminal.progress import ProgressDisplay\n"
        "ProgressDisplay.refresh = lambda self: 1 / (not pathlib.Path('.steps').exists())\n"
        "tuner.run('search.yaml', address=sys.argv[1])"
    )
    assert "ZeroDivisionError" in project.call("python", "-c", script, cluster.address, code=1).stderr
    (checkpoint,) = project.run.glob("trials/0000/checkpoint-*")
    assert checkpoint.name.endswith(f"-{len(project.notes('steps'))}")


def test_a_finished_search_warns_that_its_code_was_edited(project, capsys):
    expected = outcomes(project.write(runs=runs_of({})).inline().status())
    project.inline()
    assert "changed" not in capsys.readouterr().err
    with open(project.folder / "notes.py", "a") as module:
        module.write("EDITED = True\n")
    assert outcomes(project.inline().status()) == expected
    assert "these results are from the old code" in capsys.readouterr().err
