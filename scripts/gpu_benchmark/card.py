"""Chooses what a check or a benchmark runs on."""

from __future__ import annotations

import os
import sys

from tuner.engine.cards.nvml import visible_cards
from tuner.training.devices import why_no_gpu


def use_one_card(*, is_rehearsal: bool) -> str:
    """Shows this process and its children one card, or none in a rehearsal, and returns its name.

    It takes none of the card's memory. If there is no card, it ends the process.
    """
    if is_rehearsal:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return "the CPU, as a rehearsal whose figures say nothing about a GPU"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if reason := why_no_gpu():
        sys.exit(f"This needs a GPU, but {reason}. Add --cpu to rehearse without one.")
    return next((reader.card.name for reader in visible_cards() if reader.card.name), "a card that NVML cannot read")
