"""Sets up the cards of the stand-in for NVML that lies beside this file."""

import json
import os
import sys
from pathlib import Path

from tests.fake_nvml import pynvml

GB = 10**9
CARD = {
    "name": "Fake GPU",
    "total": 16 * GB,
    "neighbour": 0,  # the bytes that other people hold
    "watts": 100,
    "lacks": [],  # any of memory, utilisation, power, energy and processes
    "is_in_container": False,  # so that NVML's process ids match none here
    "is_exclusive": False,
    "instance_of": None,  # the index of the card that this is a MIG instance of
}


class FakeCards:
    """Cards that are all alike at first. With none, there is no driver."""

    def __init__(self, folder, count=1, **like):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.cards = [CARD | {"uuid": f"GPU-{index:08x}-fake"} | like for index in range(count)]
        self._save()

    @property
    def environment(self):
        """The variables under which a new process, such as a Ray node, takes the stand-in for NVML."""
        path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        return {pynvml.FOLDER_VARIABLE: str(self.folder), "PYTHONPATH": os.pathsep.join(path)}

    def install(self, monkeypatch):
        """Has this process and those that it starts take the stand-in."""
        from tuner.engine.cards import nvml

        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setitem(sys.modules, "pynvml", pynvml)
        monkeypatch.setattr(nvml, "pynvml", pynvml)
        return self

    def change(self, index=0, **changes):
        """Changes a card, even while a search runs."""
        self.cards[index] |= changes
        self._save()

    def _save(self):
        (self.folder / "new.json").write_text(json.dumps(self.cards))
        (self.folder / "new.json").replace(self.folder / "cards.json")
