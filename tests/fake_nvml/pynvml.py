"""A stand-in for NVML, whose cards live in a folder so that all of Ray's processes see the same ones.

    cards = FakeCards(tmp_path / "cards", count=2)    # tests/fake_nvml/__init__.py
    os.environ.update(cards.environment)              # before the cluster starts

A trial takes memory and keeps its card busy with `pynvml.use(size, busy=0.3)`. Both end with its process.
"""

import fcntl
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

FOLDER_VARIABLE = "FAKE_NVML_FOLDER"


class NVMLError(Exception):
    pass


def _folder():
    return Path(os.environ[FOLDER_VARIABLE])


def _cards():
    return json.loads((_folder() / "cards.json").read_text())


def _users(index):
    """What each live process takes of a card, by its id."""
    users = {}
    for file in _folder().glob(f"use-{index}-*.json"):
        pid = int(file.stem.rpartition("-")[2])
        try:
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                users[pid] = json.loads(file.read_text())
        except psutil.NoSuchProcess:
            pass
    return users


def own_card():
    """The index of the first card that this process can see."""
    name = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return int(name) if name.isdecimal() else nvmlDeviceGetHandleByUUID(name)


def use(size, busy=0.0):
    """Sets what this process takes of its card, or fails as torch does if there is not that much memory."""
    index = own_card()
    with open(_folder() / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        own = _users(index).get(os.getpid(), {"size": 0})
        if size - own["size"] > nvmlDeviceGetMemoryInfo(index).free:
            raise RuntimeError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        draft = _folder() / "draft"
        draft.write_text(json.dumps({"size": size, "busy": busy}))
        draft.replace(_folder() / f"use-{index}-{os.getpid()}.json")


def load():
    """The sum of `busy` on this process's card. Above 1, trials that contend should slow down by this factor."""
    return sum(user["busy"] for user in _users(own_card()).values())


def _card(index, figure=None):
    card = _cards()[index]
    if figure in card["lacks"]:
        raise NVMLError("Not Supported")
    return card


def nvmlInit():
    if not _cards():
        raise NVMLError("Driver Not Loaded")


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return sum(card["instance_of"] is None for card in _cards())


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetHandleByUUID(uuid):
    for index, card in enumerate(_cards()):
        if card["uuid"] == uuid:
            return index
    raise NVMLError("Not Found")


def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle):
    return _card(handle)["instance_of"]


def nvmlDeviceGetIndex(handle):
    return handle


def nvmlDeviceGetUUID(handle):
    return _card(handle)["uuid"]


def nvmlDeviceGetName(handle):
    return _card(handle)["name"]


def nvmlDeviceGetComputeMode(handle):
    return 3 if _card(handle)["is_exclusive"] else 0


def nvmlDeviceGetMemoryInfo(handle):
    card = _card(handle, "memory")
    used = card["neighbour"] + sum(user["size"] for user in _users(handle).values())
    return SimpleNamespace(total=card["total"], used=used, free=card["total"] - used)


def nvmlDeviceGetUtilizationRates(handle):
    _card(handle, "utilisation")
    return SimpleNamespace(gpu=round(100 * min(1, sum(user["busy"] for user in _users(handle).values()))), memory=0)


def nvmlDeviceGetPowerUsage(handle):
    return int(1000 * _card(handle, "power")["watts"])


def nvmlDeviceGetTotalEnergyConsumption(handle):
    return int(1000 * _card(handle, "energy")["watts"] * time.monotonic())


def nvmlDeviceGetComputeRunningProcesses(handle):
    offset = 10**7 if _card(handle, "processes")["is_in_container"] else 0  # beyond any real id
    return [SimpleNamespace(pid=pid + offset, usedGpuMemory=user["size"]) for pid, user in _users(handle).items()]
