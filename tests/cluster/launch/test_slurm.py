"""The sbatch script, under a real Slurm whose two nodes are this machine, in a network with nothing but loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.conftest import EVERY_PROCESS
from tests.support import ROOT, is_alive, lacks, runs_of, wait_for

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip")
# Slurm resolves no name where 127.0.0.1 is the only address.
NETWORK = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo up && exec sleep infinity"
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=2
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
# `ray start` refuses to join a cluster under the setting that keeps this suite on loopback.
RAY_ON_LOOPBACK = """
import sys
if "ray.scripts.scripts" in sys.orig_argv and "--head" not in sys.orig_argv:
    from ray._private import ray_constants, services
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
"""


def processes_with(variable, value):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(variable) == value and is_alive(process):
                found.append(process)
    return found


@pytest.fixture
def slurm(project):
    """Gives a function that runs one of Slurm's commands in the project's folder, and returns its output."""
    if not all(map(shutil.which, PROGRAMS)):
        lacks("Slurm and munge")
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        lacks("root, for Slurm's daemons and a network of their own")
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # short, since it holds sockets
    (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "sitecustomize.py").write_text((EVERY_PROCESS / "sitecustomize.py").read_text() + RAY_ON_LOOPBACK)
    python_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    variables = {"SLURM_CONF": str(folder / "slurm.conf"), "PYTHONPATH": python_path}
    network = project.start("unshare", "--net", "sh", "-c", NETWORK)
    assert network.stdout.readline() == "up\n"
    inside = ["nsenter", f"--net=/proc/{network.pid}/ns/net"]

    def run(*command):
        return project.call(*inside, *command, env=variables).stdout.strip()

    def start_daemon(*command):
        project.start(*inside, *command, env=variables, stdout=None, stderr=None)

    try:
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        for node in ("first", "second"):
            start_daemon("slurmd", "-D", "-N", node)
        wait_for(lambda: run("sinfo", "--noheader", "--format=%t %D") == "idle 2")
        yield run
    finally:
        for process in processes_with("SLURM_CONF", variables["SLURM_CONF"]):
            with contextlib.suppress(psutil.Error):
                for member in [*process.children(recursive=True), process]:
                    member.kill()
        shutil.rmtree(folder, ignore_errors=True)


def test_the_step_asks_for_the_cpus_of_the_job(project):
    srun = project.folder / "srun"
    srun.write_text('#!/bin/sh\necho "$@" > .srun\n')
    srun.chmod(0o755)
    variables = {"SLURMD_NODENAME": "first", "SLURM_JOB_NUM_NODES": "1", "SLURM_CPUS_PER_TASK": "16"}
    variables["PATH"] = f"{project.folder}{os.pathsep}{os.environ['PATH']}"
    project.call("python", "-m", "tuner.cluster.slurm", "search.yaml", env=variables, code=1)
    assert "--cpus-per-task=16" in (project.folder / ".srun").read_text().split()


@pytest.mark.slow
def test_a_job_on_two_nodes_saves_at_the_warning_and_resumes_when_it_is_requeued(project, slurm):
    runs = runs_of({"x": 1}, {"x": 2})
    project.write(task="placed.py:count_until_requeued", runs=runs, loop={"length": "9999 epochs"}, plateau=False)
    script = ROOT / "slurm" / "search.sbatch"
    options = ["--parsable", "--nodes=2", "--cpus-per-task=1", "--output=.log"]
    job = slurm("sbatch", *options, script, "search.yaml", "--no-dashboard")
    log = project.folder / ".log"

    def has_reached(expected):
        time.sleep(0.3)  # each look starts a process
        found = slurm("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")
        assert found != "FAILED", log.read_text()
        return found == expected

    def has_no_processes():
        return not processes_with("SLURM_SUBMIT_DIR", str(project.folder))

    wait_for(lambda: has_reached("RUNNING") and len({note["x"] for note in project.notes("epochs")}) == 2, 300)
    slurm("scancel", "--batch", "--signal=USR1", job)
    wait_for(lambda: has_reached("PENDING"))
    assert project.status()["state"] == "interrupted"
    reached = {note["x"]: note["epoch"] for note in project.notes("epochs")}

    # Slurm would wait two minutes, so that nothing of the job's first run is mistaken for its second.
    wait_for(has_no_processes)
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")
    wait_for(lambda: has_reached("COMPLETED"), 300)
    starts = project.notes("starts")
    assert {start["node"] for start in starts if not start["restarts"]} == {"first", "second"}
    assert {start["x"]: start["epoch"] for start in starts if start["restarts"]} == reached
    assert {(start["cpus"], start["home"]) for start in starts} == {(2, os.environ["HOME"])}
    assert project.status()["state"] == "completed"
    assert log.read_text().count("Ray is up on") == 4
    wait_for(has_no_processes)
