"""A save goes on in the background only if its copy fits into the container or the job."""

import psutil
import pytest
import torch

from tuner.core import memory
from tuner.core.memory import MEBIBYTE, available_memory
from tuner.training.checkpoint.staging import StagingBuffer

V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", 2**63 - 4096)
V2 = ("memory.max", "memory.current", "inactive_file", "max")


@pytest.mark.parametrize(
    ("membership", "root", "kind", "names", "limited"),
    [
        ("0::/", "/", "cgroup2", V2, ""),  # Docker
        ("0::/job/step/task", "/", "cgroup2", V2, "job"),
        ("4:memory:/docker/abc\n0::/", "/docker/abc", "cgroup", V1, ""),
        ("4:cpu,memory:/job/step/task", "/", "cgroup", V1, "job"),
    ],
)
def test_the_limit_of_a_control_group_counts(tmp_path, monkeypatch, membership, root, kind, names, limited):
    limit, usage, cache, unlimited = names
    top = tmp_path / "groups"
    (top / "job/step/task").mkdir(parents=True)
    for group, size in {"job/step/task": unlimited, limited: 100 * MEBIBYTE}.items():
        (top / group / limit).write_text(f"{size}\n")
        (top / group / usage).write_text(f"{90 * MEBIBYTE}\n")
        (top / group / "memory.stat").write_text(f"anon 5\n{cache} {30 * MEBIBYTE}\n")
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {top} rw shared:1 - {kind} none rw\n")
    monkeypatch.setattr(memory, "PROC", tmp_path)

    assert available_memory() == 40 * MEBIBYTE
    assert StagingBuffer().stage(torch.zeros(8 * MEBIBYTE, dtype=torch.uint8)) is not None
    assert StagingBuffer().stage(torch.zeros(12 * MEBIBYTE, dtype=torch.uint8)) is None


def test_a_slurm_job_has_what_its_processes_leave_of_its_limit(monkeypatch):
    used = psutil.Process().memory_info().rss // MEBIBYTE
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(used + 100))
    assert available_memory() / MEBIBYTE == pytest.approx(100, abs=20)
