"""An embedded Ray in other people's surroundings: a share of a machine, and `uv run`."""

import os
import sys

import pytest

from tuner.cluster.runtime import compat
from tuner.cluster.runtime.allocation import MEBIBYTE, Allocation


@pytest.mark.parametrize(
    ("affinity", "variables", "expected"),
    [
        (128, "", (None, None, None)),
        (8, "", (8, None, None)),
        (128, "SLURM_CPUS_ON_NODE=8 SLURM_MEM_PER_CPU=1000", (8, 0, 8000 * MEBIBYTE)),
        (4, "SLURM_CPUS_ON_NODE=8 SLURM_MEM_PER_NODE=500 CUDA_VISIBLE_DEVICES=2,3", (4, None, 500 * MEBIBYTE)),
        (8, "SLURM_CPUS_ON_NODE=8 SLURM_GPUS_ON_NODE=2 SLURM_MEM_PER_GPU=300", (8, None, 600 * MEBIBYTE)),
        (128, "SLURM_CPUS_ON_NODE=128 SLURM_MEM_PER_NODE=0", (None, None, None)),
    ],
)
def test_what_is_allotted_of_128_cores(monkeypatch, affinity, variables, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)), raising=False)
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert Allocation.of_this_process() == Allocation(*expected)


def test_a_containers_quota_below_the_affinity_still_counts(monkeypatch):
    monkeypatch.setattr(compat, "detected_cpus", lambda: 2)
    assert Allocation(cpus=8, gpus=None, memory=None).ray_options() == {"num_cpus": 2}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs taskset")
def test_under_taskset_and_uv_run_ray_keeps_to_its_share_and_workers_have_the_users_home(project):
    project.write(task="placed.py:describe_cluster", runs=[{}])
    core = min(os.sched_getaffinity(0))
    # Ray knows `uv run` by a parent's command line, so a shell under that name stands in for it.
    (project.folder / "run").write_text(f"taskset -c {core} tune-run search.yaml --no-dashboard; exit $?")
    project.call("uv", "run", executable="/bin/bash", env={"SLURM_MEM_PER_NODE": "2000"})
    (seen,) = project.notes("cluster")
    assert seen["resources"]["CPU"] == seen["affinity"] == 1
    assert seen["resources"]["memory"] + seen["resources"]["object_store_memory"] == 2000 * MEBIBYTE
    assert not {"working_dir", "py_executable"} & seen["runtime_env"].keys()
    # Ray runs pip with the runtime environment's variables, so it finds the user's pip.conf and .netrc.
    assert seen["home"] == seen["runtime_env"]["env_vars"]["HOME"] == os.environ["HOME"]
