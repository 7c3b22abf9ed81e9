"""Writes down at once what a trial's code logs to W&B, whose own file is written late and loses its end to a kill.

A worker hooks a function with this file too.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .wrapping import wrap

CALLS_FILE = "calls.log"  # beside the `.wandb` file. It holds W&B's own records, each after its length
LENGTH = struct.Struct("<I")


def write_calls_down(run: Any) -> None:
    """Appends a run's rows, summary and metric definitions to its `CALLS_FILE`, before W&B gets them."""
    interface = getattr(run, "_interface", None)
    if run.disabled or not hasattr(interface, "_publish") or "_publish" in vars(interface):  # or hooked already
        return
    path = Path(run.dir).with_name(CALLS_FILE)

    def publish(original: Callable[..., Any], record: Any, *args: Any, **kwargs: Any) -> Any:
        if record.WhichOneof("record_type") in ("summary", "metric") or record.request.HasField("partial_history"):
            data = record.SerializeToString()
            with path.open("ab", buffering=0) as file:
                file.write(LENGTH.pack(len(data)) + data)
        return original(record, *args, **kwargs)

    path.touch()
    wrap(interface, "_publish", publish)
