"""The live leaderboard in a Jupyter notebook."""

from __future__ import annotations

import sys
from importlib import import_module

from tuner.secrets.redaction import redact


def is_in_notebook() -> bool:
    """Returns whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBoard:
    """One output of the running cell, which is redrawn in place. It is plain text, so it needs no widgets."""

    def __init__(self) -> None:
        self._handle = import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, lines: list[str]) -> None:
        """Replaces what the output shows."""
        self._handle.update({"text/plain": redact("\n".join(lines))}, raw=True)
