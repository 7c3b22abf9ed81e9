"""Keeps what the other ranks of a distributed script print apart from what the first one prints."""

from __future__ import annotations

import os
import sys

from tuner_connection import OBSERVED_RANK_VARIABLE, OTHER_RANKS_VARIABLE, is_first_rank

TYPE_CHECKING = False  # this file is imported at every start
if TYPE_CHECKING:
    from typing import Any


def divert_other_ranks() -> None:
    """Points the output of any rank but the first at the worker's FIFO, which is logged and gives no scores."""
    if OTHER_RANKS_VARIABLE not in os.environ or is_first_rank():
        return
    # Children inherit the new output. One that was given a pipe instead must keep it, since its parent reads from it.
    path = os.environ.pop(OTHER_RANKS_VARIABLE)
    try:
        fifo = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:  # the trial is over, or this rank is on another machine
        return
    os.set_blocking(fifo, True)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os.dup2(fifo, 1)
    os.dup2(fifo, 2)
    os.close(fifo)


def hook_process_group(module: Any) -> None:
    """Learns the rank from `torch.distributed`, since `mp.spawn` passes it as an argument and sets no variable."""
    from .wrapping import call_after

    def observe_rank(*_: Any, **__: Any) -> None:
        if module.get_rank() > 0:
            os.environ[OBSERVED_RANK_VARIABLE] = str(module.get_rank())
        divert_other_ranks()

    call_after(module, "init_process_group", observe_rank)
