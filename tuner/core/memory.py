"""How much memory this process may still take, within the limits of its container or its Slurm job."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEBIBYTE = 1 << 20
PROC = Path("/proc/self")
# By the type of a control group's file system: its limit, its usage, and the part of that which is idle page cache.
_CGROUP_NAMES = {
    "cgroup2": ("memory.max", "memory.current", "inactive_file"),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def slurm_number(name: str) -> int:
    """Returns the value of one of Slurm's variables, or 0 if it is unset."""
    value = os.environ.get(f"SLURM_{name}", "")
    if value.isdecimal():
        return int(value)
    return 0


def slurm_memory() -> int | None:
    """Returns the bytes that Slurm has allotted to this job on this node, if it has set a limit."""
    mebibytes = (
        slurm_number("MEM_PER_NODE")
        or slurm_number("MEM_PER_CPU") * slurm_number("CPUS_ON_NODE")
        or slurm_number("MEM_PER_GPU") * slurm_number("GPUS_ON_NODE")
    )
    return mebibytes * MEBIBYTE or None


def available_memory() -> int:
    """Returns the bytes that are free on the machine, or under the tightest limit on this process."""
    amounts = [psutil.virtual_memory().available, *_free_in_control_groups()]
    if limit := slurm_memory():  # without control groups, Slurm polls a job's processes, and kills it above the limit
        amounts.append(limit - _used_by_slurm_job())
    return max(0, min(amounts))


def _used_by_slurm_job() -> int:
    job = os.environ.get("SLURM_JOB_ID")
    used = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid == os.getpid() or (job and process.environ().get("SLURM_JOB_ID") == job):
                used += process.memory_info().rss
    return used


def _free_in_control_groups() -> Iterator[int]:
    for kind, folder in _control_groups():
        limit_file, usage_file, cache_key = _CGROUP_NAMES[kind]
        with suppress(OSError, ValueError):  # a group without a limit has no such file, or "max" in it
            free = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
            with suppress(OSError):
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free += int(counts.get(cache_key, 0))
            yield free


def _control_groups() -> Iterator[tuple[str, Path]]:
    """Yields this process's groups and all above them, since Slurm and Kubernetes set their limits further up."""
    try:
        memberships = (PROC / "cgroup").read_text().splitlines()
        mounts = (PROC / "mountinfo").read_text(errors="replace").splitlines()
    except OSError:  # only Linux has them
        return
    groups = {}
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = Path(group)
        elif "memory" in controllers.split(","):
            groups["cgroup"] = Path(group)
    for line in mounts:
        root, mount_point = line.split()[3:5]
        kind = line.partition(" - ")[2].partition(" ")[0]
        if kind not in groups:
            continue
        # A container has only its own part of the tree mounted.
        within = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
        for group_path in (within, *within.parents):
            yield kind, Path(mount_point, group_path)
