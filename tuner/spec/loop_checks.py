"""Checks the settings of a function or a command, which has its own training loop and is known only by its reports."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from tuner.core.capabilities import Capabilities
from tuner.spec.files.document import Document
from tuner.spec.settings.amounts import parse_amount
from tuner.spec.settings.blocks import Loop, Settings
from tuner.spec.task_source import TaskSource

OWN_LOOP_KEYS = ("length", "seed")  # the others steer the built-in loop


def complete_loop(document: Document, loop: dict[str, Any], capabilities: Capabilities) -> dict[str, Any]:
    """Returns `loop` as written, with a null length where none is given and none is needed."""
    if capabilities.knows_length:
        return {key: value for key, value in loop.items() if (key, value) != ("length", None)}
    for key in loop:
        if key in Loop.model_fields and key not in OWN_LOOP_KEYS:
            document.warn(("loop", key), "this has no effect, since only a Task uses the built-in loop. Remove it.")
    document.data["loop"] = {"length": None} | loop
    return dict(document.data["loop"])


def check_own_loop(document: Document, task: object, settings: Settings, loop: dict[str, Any]) -> None:
    """Reports the settings that only the built-in loop could honour."""
    search = settings.search
    amounts = {
        ("loop", "length"): loop["length"],
        ("search", "budget"): search.budget,
        ("search", "halving", "first"): search.halving and search.halving.first,
        ("search", "halving", "last"): search.halving and search.halving.last,
        ("plateau", "after"): settings.plateau and settings.plateau.after,
    }
    for path, amount in amounts.items():
        with suppress(ValueError):  # no amount, or one that the dry run checks
            if parse_amount(amount).unit == "examples":
                document.fault(path, "only a Task counts examples. Write it in epochs, one for each report.")
    if settings.repeats.folds:
        document.fault(("repeats", "folds"), "only a Task is given folds. Use `seeds`, or cross-validate in your code.")
    if settings.resources.workers > 1 and isinstance(task, TaskSource):
        document.fault(("resources", "workers"), "a function runs in one process. Remove this, or write a Task.")
