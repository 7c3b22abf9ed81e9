"""Turns a machine's facts into the findings of `tuner doctor`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from tuner.cluster.doctor.node_facts import NodeFacts, SharingFacts

MIN_FREE_BYTES = 5 * 10**9
MIN_FREE_SHARED_MEMORY_BYTES = 10**9
MIN_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version, on Linux
START_MPS = "`nvidia-cuda-mps-control -d`"
INSTALL_TORCH = "Install a build of torch for this driver, as https://pytorch.org/get-started/locally/ shows."


class Level(StrEnum):
    """How much a finding matters. After an error, a search would fail or leave the node out."""

    OK = "ok"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    """One thing that the doctor found, with its fix unless all is well."""

    level: Level
    topic: str
    text: str
    fix: str | None = None


def diagnose(facts: NodeFacts, *, storage: str, own_versions: dict[str, str], ray_gpus: float | None) -> list[Finding]:
    """Returns the findings for one machine.

    Args:
        facts: What was gathered there.
        storage: The folder or URI that holds runs, without secrets.
        own_versions: The versions on the machine that the doctor runs on, which the others should match.
        ray_gpus: The GPUs that Ray offers on this node, or None outside a cluster.
    """
    return [*_software(facts, own_versions), *_gpus(facts, ray_gpus), *_storage(facts, storage), *_disks(facts)]


def _software(facts: NodeFacts, own_versions: dict[str, str]) -> Iterator[Finding]:
    yield Finding(Level.OK, "versions", ", ".join(f"{name} {version}" for name, version in facts.versions.items()))
    for name, version in facts.versions.items():
        wanted = own_versions.get(name, version)
        if version.partition("+")[0] != wanted.partition("+")[0]:  # a head may well have torch's CPU build
            text = f"{name} is {version} here, and {wanted} on the driver's node."
            yield Finding(Level.WARNING, "versions", text, "Install one version everywhere, since trials change nodes.")
    if facts.import_error:
        text = f"a worker cannot start: {facts.import_error}"
        yield Finding(Level.ERROR, "imports", text, "Install tuner and its dependencies on this node.")
    if facts.torch.import_error:
        text = f"torch cannot be imported: {facts.torch.import_error}"
        yield Finding(Level.ERROR, "imports", text, "Install torch on this node.")


def _gpus(facts: NodeFacts, ray_gpus: float | None) -> Iterator[Finding]:
    torch = facts.torch
    if torch.import_error:
        return
    if facts.driver_error:
        text = f"nvidia-smi fails: {facts.driver_error}"
        yield Finding(Level.WARNING, "gpu", text, "If this node should have GPUs, reinstall the driver or reboot.")
    if torch.gpus and not torch.gpu_error:
        yield Finding(Level.OK, "gpu", f"torch ran a kernel on {len(torch.gpus)} GPU(s): {', '.join(torch.gpus)}")
        if ray_gpus is not None and ray_gpus != len(torch.gpus):
            level = Level.ERROR if ray_gpus > len(torch.gpus) else Level.WARNING
            text = f"Ray offers {ray_gpus:g} GPU(s), and torch sees {len(torch.gpus)}."
            yield Finding(level, "gpu", text, f"Start this node with `ray start --num-gpus={len(torch.gpus)}`.")
        if facts.sharing:
            yield from _sharing(facts.sharing)
    elif facts.driver_gpus or ray_gpus:
        yield _unusable_gpus(facts, ray_gpus)
    else:
        yield Finding(Level.OK, "gpu", "none, so trials train on the CPU, and a task may not ask for one")


def _sharing(facts: SharingFacts) -> Iterator[Finding]:
    if "memory" in facts.unread:
        text = "NVML cannot read the cards, so their use is not recorded."
        yield Finding(Level.WARNING, "nvml", text, "In a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES.")
    elif facts.unread:
        yield Finding(Level.OK, "nvml", f"a card does not give its {' or its '.join(facts.unread)}")
    if facts.is_order_unknown:
        text = "the cards differ, so CUDA may number them otherwise than NVML, and the wrong card would be measured."
        yield Finding(Level.WARNING, "nvml", text, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID before Ray or tune-run starts.")
    if facts.is_mps_running:
        yield Finding(Level.OK, "mps", "running, so the kernels of trials that share a card can overlap")
    elif facts.has_exclusive_card:
        text = "a card's compute mode admits only one process, so trials cannot share it without MPS."
        yield Finding(Level.WARNING, "mps", text, f"Start MPS with {START_MPS}, or set `resources: {{gpu: 1}}`.")
    else:
        text = (
            "not running, so trials that share a card take turns on it. MPS would help where small models keep a "
            f"shared card nearly 100% busy. {START_MPS} starts it"
        )
        yield Finding(Level.OK, "mps", text)


def _unusable_gpus(facts: NodeFacts, ray_gpus: float | None) -> Finding:
    """Returns the reason why torch cannot use the GPUs that the driver or Ray knows of."""
    torch = facts.torch
    if facts.visible_devices in ("", "-1", "NoDevFiles") and not ray_gpus:
        text = f"CUDA_VISIBLE_DEVICES hides all {facts.driver_gpus} GPU(s), so trials train on the CPU."
        return Finding(Level.WARNING, "gpu", text, "Unset it, or ask your scheduler for a GPU.")
    if not facts.driver_gpus:
        text = f"Ray offers {ray_gpus:g} GPU(s), and neither torch nor nvidia-smi finds any."
        fix = "Install the driver, give the container its GPUs, or start this node with `ray start --num-gpus=0`."
        return Finding(Level.ERROR, "gpu", text, fix)
    if not torch.is_gpu_build:
        text = f"there are {facts.driver_gpus} GPU(s), but this build of torch is for CPUs only."
        return Finding(Level.ERROR, "gpu", text, INSTALL_TORCH)
    needed = MIN_DRIVER.get(str(torch.cuda_version).partition(".")[0], 0)
    installed = str(facts.driver_version).partition(".")[0]
    if installed.isdecimal() and int(installed) < needed:
        text = f"torch is built for CUDA {torch.cuda_version}, which needs driver {needed} or later."
        text += f" The driver is {facts.driver_version}."
        return Finding(Level.ERROR, "gpu", text, f"{INSTALL_TORCH} Or upgrade the driver.")
    fix = f"{INSTALL_TORCH} In a container, the driver's libraries also have to be on LD_LIBRARY_PATH."
    return Finding(Level.ERROR, "gpu", f"torch cannot use the GPUs: {torch.gpu_error}", fix)


def _storage(facts: NodeFacts, storage: str) -> Iterator[Finding]:
    if facts.storage_error:
        fix = "Set `storage` to a folder that all nodes can write at one path, or a URI that all have credentials for."
        yield Finding(Level.ERROR, "storage", f"{storage} cannot be used: {facts.storage_error}", fix)
    elif not facts.import_error:
        yield Finding(Level.OK, "storage", f"{storage} can be read and written")


def _disks(facts: NodeFacts) -> Iterator[Finding]:
    for folder, free in facts.free_bytes.items():
        needed = MIN_FREE_BYTES
        fix = "Free some space, or move `storage` or TMPDIR to a larger disk. `keep.disk` limits a run's size."
        if folder == "/dev/shm":
            needed = MIN_FREE_SHARED_MEMORY_BYTES
            fix = "Data loaders and Ray need shared memory. In Docker, pass --shm-size=2g."
        text = f"{free / 1e9:.1f} GB free in {folder}"
        if free < needed:
            yield Finding(Level.WARNING, "disk", f"only {text}.", fix)
        else:
            yield Finding(Level.OK, "disk", text)
