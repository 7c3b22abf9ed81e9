"""The searches to disturb: each kind of code, on a disk and on S3, inline and on Ray."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

SCRIPT = "${interpreter} script.py ${args} "
CODE: dict[str, dict[str, Any]] = {
    "script-overwrites": {"command": SCRIPT + "--saves=after-each-score --output=${trial_dir}"},
    "script-keeps-best": {"command": SCRIPT + "--saves=before-a-best-score --output=results"},
    "script-saves-last": {"command": SCRIPT + "--saves=at-the-end --output=${trial_dir}"},
    "script-reports": {"command": SCRIPT + "--saves=with-reports"},
    "function": {"task": "script.py:train_with_reports"},
    "task": {
        "task": "with_task.py:Line",
        "objective": {"metric": "loss", "mode": "min"},
        "loop": {"length": "6 epochs", "checkpoint_every": "3 steps"},
    },
    "lightning": {"task": "with_lightning.py:train"},
    "transformers": {"task": "with_transformers.py:train", "objective": {"metric": "eval_loss", "mode": "min"}},
}


@dataclass(frozen=True)
class Search:
    """One of `CODE`, with where it is stored and what runs it."""

    code: str
    storage: str  # "disk" or "s3"
    executor: str  # "inline" or "ray"

    @property
    def name(self) -> str:
        return f"{self.code}-{self.storage}-{self.executor}"

    @property
    def is_command(self) -> bool:
        return "command" in CODE[self.code]

    @property
    def faults(self) -> int:
        """How many it gets by default. That is fewer where each restart has to import torch or to start Ray."""
        if self.code in ("task", "lightning", "transformers"):
            return 8
        return 12 if self.executor == "ray" else 21

    @property
    def file(self) -> dict[str, Any]:
        """The search file. Halving and the plateau rule act early, so that pauses and stops mix with the faults."""
        return {
            "name": self.name,
            "objective": {"metric": "val_loss", "mode": "min"},
            "space": {"allocate|lr": {"loguniform": [0.1, 0.5]}},
            "search": {"trials": 4, "concurrency": 2, "halving": {"first": "2 epochs", "factor": 2}},
            "plateau": {"ewma_delta": 0.15, "step_delta": 0.03, "patience": 1},
            "keep": {"best": 3 if self.executor == "ray" else 100},  # the more models, the more there is to check
            **CODE[self.code],
        }


SEARCHES = [
    *(Search(code, storage, "inline") for code in CODE for storage in ("disk", "s3")),
    Search("script-overwrites", "s3", "ray"),
    Search("script-keeps-best", "disk", "ray"),
    Search("function", "s3", "ray"),
    Search("task", "disk", "ray"),
    Search("lightning", "disk", "ray"),
    Search("transformers", "s3", "ray"),
]
