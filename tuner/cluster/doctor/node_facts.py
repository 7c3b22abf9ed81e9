"""Gathers what `tuner doctor` needs to know about the machine that this runs on.

Only the standard library is imported at the top, since a broken installation is one of the things to find.
"""

from __future__ import annotations

import os
import platform
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module, metadata

PACKAGES = ("ray", "torch", "numpy", "pydantic", "pyarrow")
WORKER_MODULES = ("ray.tune", "tuner.engine.worker", "pynvml")
DRIVER_SECONDS = 30  # `nvidia-smi` hangs on a GPU that has fallen off the bus


@dataclass
class TorchFacts:
    """What torch can do on a machine."""

    import_error: str | None = None
    cuda_version: str | None = None  # that it was built for
    is_gpu_build: bool = False
    gpus: list[str] = field(default_factory=list)  # the names of those that ran a kernel
    gpu_error: str | None = None


@dataclass
class SharingFacts:
    """What decides how well a machine's cards can be measured and shared."""

    unread: list[str]  # the figures that NVML lacks for some card
    has_exclusive_card: bool  # whose compute mode admits one process
    is_mps_running: bool
    is_order_unknown: bool  # the cards differ, so CUDA may number them otherwise than NVML


@dataclass
class NodeFacts:
    """One machine's software, GPUs and disks."""

    host: str
    versions: dict[str, str]
    torch: TorchFacts
    import_error: str | None = None  # of what a worker needs besides torch
    driver_version: str | None = None
    driver_gpus: int = 0  # the cards that NVIDIA's driver lists
    driver_error: str | None = None
    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES
    sharing: SharingFacts | None = None  # where torch can use NVIDIA's cards
    storage_error: str | None = None
    free_bytes: dict[str, int] = field(default_factory=dict)  # by folder


def _describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def installed_versions() -> dict[str, str]:
    """Returns the versions of Python and of the packages that all nodes should agree on."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _torch_facts() -> TorchFacts:
    try:
        import torch
    except Exception as error:
        return TorchFacts(import_error=_describe(error))
    facts = TorchFacts(cuda_version=torch.version.cuda, is_gpu_build=bool(torch.version.cuda or torch.version.hip))
    if not facts.is_gpu_build:
        return facts
    try:
        torch.cuda.init()  # which gives the reason, where `is_available` only says no
        for index in range(torch.cuda.device_count()):
            torch.ones(2, device=f"cuda:{index}").sum().item()  # fails on a card that the build has no kernels for
            facts.gpus.append(torch.cuda.get_device_name(index))
    except Exception as error:
        facts.gpu_error = _describe(error)
    return facts


def _import_error() -> str | None:
    try:
        for module in WORKER_MODULES:
            import_module(module)
    except Exception as error:
        return _describe(error)
    return None


def _add_driver(facts: NodeFacts) -> None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=DRIVER_SECONDS)
    except FileNotFoundError:
        return
    except (OSError, subprocess.TimeoutExpired) as error:
        facts.driver_error = _describe(error)
        return
    if answer.returncode:
        facts.driver_error = " ".join(f"{answer.stdout} {answer.stderr}".split())
    elif versions := answer.stdout.split():
        facts.driver_version = versions[0]
        facts.driver_gpus = len(versions)


def sharing_facts() -> SharingFacts:
    """Reads each visible card once."""
    from tuner.engine.cards.nvml import visible_cards

    readers = visible_cards()
    readings = [reader.read() for reader in readers]
    figures: dict[str, list[float | None]] = {
        "utilisation": [reading.utilisation for reading in readings],
        "memory": [reading.used_bytes for reading in readings],
        "energy": [reading.watts if reading.joules is None else reading.joules for reading in readings],
    }
    pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    are_alike = len({reader.card.name for reader in readers}) <= 1
    are_named = os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith(("GPU-", "MIG-"))
    return SharingFacts(
        unread=[name for name, values in figures.items() if not values or None in values],
        has_exclusive_card=any(reader.is_exclusive() for reader in readers),
        is_mps_running=os.path.exists(os.path.join(pipes, "control")),
        is_order_unknown=not (are_alike or are_named or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"),
    )


def _storage_error(storage: str, probe: str) -> str | None:
    """Reads the file that the doctor has left in the storage, and writes one of its own."""
    try:
        from tuner.storage.store import open_store

        store = open_store(storage)
        if store.size(probe) is None:
            return "a file that was just written there is missing on this node"
        own = f"{probe}-{socket.gethostname()}-{os.getpid()}"
        store.write(own, b"")
        store.delete(own)
    except Exception as error:
        return _describe(error)
    return None


def gather_facts(storage: str, probe: str | None) -> NodeFacts:
    """Examines this machine.

    Args:
        storage: The folder or URI that holds runs.
        probe: The name of a file in the storage that every node should see, or None to leave the storage untried.
    """
    facts = NodeFacts(socket.gethostname(), installed_versions(), _torch_facts(), _import_error())
    facts.visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    _add_driver(facts)
    if facts.torch.gpus and facts.torch.cuda_version and not (facts.import_error or facts.driver_error):
        facts.sharing = sharing_facts()
    if probe and not facts.import_error:
        facts.storage_error = _storage_error(storage, probe)
    for folder in (storage, tempfile.gettempdir(), "/dev/shm"):
        if os.path.isdir(folder):
            facts.free_bytes[folder] = shutil.disk_usage(folder).free
    return facts
