"""`tuner doctor`, and the address of a cluster that this machine is not part of."""

import os
import socket

import pytest

from tuner.cluster.doctor.findings import Level, diagnose
from tuner.cluster.doctor.node_facts import NodeFacts, TorchFacts
from tuner.cluster.runtime.connection import connected
from tuner.errors import InputError

VERSIONS = {"python": "3.11.7", "torch": "2.13.0"}
WORKS = TorchFacts(cuda_version="13.0", is_gpu_build=True, gpus=["H100"])
FAILS = TorchFacts(cuda_version="13.0", is_gpu_build=True, gpu_error="RuntimeError: no kernel image is available")
DRIVER = {"driver_version": "580.65.06", "driver_gpus": 1}


@pytest.mark.parametrize(
    ("facts", "ray_gpus", "expected"),
    [
        ({"torch": WORKS, **DRIVER}, 1, None),
        ({"torch": FAILS}, 0, None),
        ({"versions": VERSIONS | {"torch": "2.13.0+cpu"}}, None, None),
        ({"torch": FAILS, **DRIVER, "driver_version": "550.54.15"}, 1, "error: needs driver 580 or later"),
        ({"torch": FAILS, **DRIVER}, None, "error: no kernel image"),
        (DRIVER, None, "error: for CPUs only"),
        ({"torch": FAILS}, 2, "error: Ray offers 2 GPU(s), and neither"),
        ({"torch": FAILS, **DRIVER, "visible_devices": ""}, None, "warning: hides all 1"),
        ({"torch": WORKS, **DRIVER}, 0, "warning: Ray offers 0 GPU(s), and torch sees 1"),
        ({"driver_error": "Driver/library version mismatch"}, None, "warning: version mismatch"),
        ({"versions": VERSIONS | {"torch": "2.8.0"}}, 0, "warning: torch is 2.8.0 here, and 2.13.0"),
        ({"torch": TorchFacts(import_error="No module named torch")}, 1, "error: No module named torch"),
        ({"import_error": "No module named pandas"}, 0, "error: No module named pandas"),
        ({"free_bytes": {"/dev/shm": 64 << 20, "/runs": 10**11}}, None, "warning: only 0.1 GB free in /dev/shm"),
    ],
)
def test_each_fault_is_one_finding_with_a_fix(facts, ray_gpus, expected):
    node = NodeFacts(**{"host": "node", "versions": VERSIONS, "torch": TorchFacts()} | facts)
    findings = diagnose(node, storage="/runs", own_versions=VERSIONS, ray_gpus=ray_gpus)
    problems = [finding for finding in findings if finding.level is not Level.OK]
    if expected is None:
        assert problems == []
        return
    level, _, text = expected.partition(": ")
    (problem,) = problems
    assert problem.level == level and text in problem.text and problem.fix


@pytest.mark.slow
def test_this_machine_with_two_cards_that_torch_cannot_use(project, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 470.57.02\necho 470.57.02\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    project.write(runs=[{}])
    before = set(project.folder.iterdir())
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}
    lines = project.call("tuner", "doctor", "search.yaml", env=variables, code=1).stdout.splitlines()
    assert lines[0] == socket.gethostname()
    assert [line.split()[:2] for line in lines[1:5]] == [
        ["ok", "versions"],
        ["error", "gpu"],
        ["fix", "Install"],
        ["ok", "storage"],
    ]
    assert set(project.folder.iterdir()) == before


@pytest.mark.slow
def test_a_driver_outside_the_cluster_is_told_to_submit_a_job():
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        with pytest.raises(InputError, match=r"--address http://127\.0\.0\.1:8265"), connected("search", address):
            pass
