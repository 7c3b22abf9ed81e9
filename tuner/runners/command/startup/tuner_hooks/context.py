"""Finds the cells of a logged row that tell its series apart. The worker reads log files with this too."""

from __future__ import annotations

import re

PHASE = re.compile(r"train(ing)?|val(id(ation|ate)?)?|dev|eval(uation|uate)?|test(ing)?", re.IGNORECASE)
PHASE_COLUMN = re.compile(r"(.*[_./ ])?(split|phase|stage|mode|set|subset|dataset|task)(_name)?", re.IGNORECASE)
PART_COLUMN = re.compile(r"(?:.*[_./ ])?(fold|rank|seed|split)(?:_id|_idx|_index)?", re.IGNORECASE)
SWITCH_COLUMN = re.compile(r"(?P<is>is_?)?(?:(?P<train>train(ing)?)|val|validation|eval|(?P<test>test))", re.IGNORECASE)


def phase_words(column: str, cell: object) -> str:
    """Returns what a cell says of its row's phase, such as `split val`, or "" if it says nothing.

    Example:
        >>> phase_words("training", False), phase_words("phase", "val"), phase_words("note", "hello")
        ('validation', 'phase val', '')
    """
    if not isinstance(cell, (str, int)):
        return ""
    text = str(cell)
    switch = SWITCH_COLUMN.fullmatch(column)
    if switch and (text.lower() in ("true", "false") or (switch["is"] and text in ("0", "1"))):
        is_on = text.lower() in ("true", "1")
        if switch["test"]:
            return "test" if is_on else ""
        return "training" if is_on == bool(switch["train"]) else "validation"
    is_text = isinstance(cell, str) and not re.fullmatch(r"[-+.\de]*|nan", text)
    if is_text and (PHASE.fullmatch(text) or PHASE_COLUMN.fullmatch(column) or PART_COLUMN.fullmatch(column)):
        return f"{column} {text}".strip()
    return ""
