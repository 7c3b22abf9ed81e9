"""The share of this machine that a scheduler or `taskset` has allotted. Ray alone would count all of it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tuner.cluster.runtime import compat
from tuner.core.memory import MEBIBYTE, slurm_memory, slurm_number

OBJECT_STORE_SHARE = 0.1  # a search keeps next to nothing there, so most of the memory is left to trials
MIN_OBJECT_STORE_BYTES = 100 * MEBIBYTE  # Ray refuses much less
MAX_OBJECT_STORE_BYTES = 4096 * MEBIBYTE


@dataclass(frozen=True)
class Allocation:
    """The limits on this process. Where one is None, Ray's own count is right.

    Args:
        cpus: The number of cores.
        gpus: The number of GPUs.
        memory: The bytes of memory.
    """

    cpus: int | None
    gpus: int | None
    memory: int | None

    @classmethod
    def of_this_process(cls) -> Allocation:
        """Reads the limits from the CPU affinity and from Slurm's variables."""
        return cls(_allotted_cpus(), _allotted_gpus(), slurm_memory())

    def ray_options(self) -> dict[str, int]:
        """Returns the options that keep a Ray node within the limits, named as for `ray start` but with underscores."""
        options = {}
        if self.cpus is not None:
            options["num_cpus"] = min(self.cpus, compat.detected_cpus())  # a container's quota may be lower still
        if self.gpus is not None:
            options["num_gpus"] = self.gpus
        if self.memory is not None:
            object_store = int(self.memory * OBJECT_STORE_SHARE)
            object_store = min(max(object_store, MIN_OBJECT_STORE_BYTES), MAX_OBJECT_STORE_BYTES)
            options["object_store_memory"] = object_store
            options["memory"] = max(self.memory - object_store, MEBIBYTE)
        return options


def _machine_cpus() -> int:
    return os.cpu_count() or 1


def _allotted_cpus() -> int | None:
    cpus = slurm_number("CPUS_ON_NODE") or _machine_cpus()
    if hasattr(os, "sched_getaffinity"):  # macOS has none
        cpus = min(cpus, len(os.sched_getaffinity(0)))
    if cpus < _machine_cpus():
        return cpus
    return None


def _allotted_gpus() -> int | None:
    """Returns 0 for a Slurm job that shares its node and was given no GPU.

    Slurm names the GPUs that it grants in `CUDA_VISIBLE_DEVICES`, which Ray reads, but sets nothing if it grants none.
    A job with the whole node keeps its GPUs, since some sites do not schedule them at all.
    """
    shares_its_node = 0 < slurm_number("CPUS_ON_NODE") < _machine_cpus()
    was_granted_any = slurm_number("GPUS_ON_NODE") or "CUDA_VISIBLE_DEVICES" in os.environ
    if shares_its_node and not was_granted_any:
        return 0
    return None
