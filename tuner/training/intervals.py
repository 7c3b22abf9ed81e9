"""`trial.every`: remembers when each call of it was last true."""

from __future__ import annotations

import dis
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType

from tuner.core.progress import Progress
from tuner.spec.settings.amounts import parse_amount

Trigger = tuple[int, int]  # how many times the amount had passed when the call was last true, and at which step
NEVER_TRUE: Trigger = (0, -1)


@lru_cache(maxsize=256)
def _call_name(code: CodeType, offset: int, amount: str) -> str:
    """Names a call by its function and its turn among like calls there, so that moving its line changes nothing."""
    marker = amount if amount in code.co_consts else "every"
    earlier = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.offset < offset and instruction.argval == marker
    ]
    return f"{code.co_qualname}#{len(earlier)}"


class IntervalTriggers:
    """One trigger for each call of `trial.every` in the task's code.

    Args:
        is_training: Returns whether the task is training. A call has another trigger during evaluations.
    """

    def __init__(self, is_training: Callable[[], bool]) -> None:
        self._is_training = is_training
        self.by_call: dict[str, Trigger] = {}

    def is_due(self, caller: FrameType, written: str, at: Progress) -> bool:
        """Returns what the call of `trial.every(written)` in this frame returns."""
        amount = parse_amount(written)
        suffix = f" {amount} {self._is_training()}"
        key = _call_name(caller.f_code, caller.f_lasti, written) + suffix
        if key not in self.by_call:  # a checkpoint may have one trigger for all the calls in a function
            self.by_call[key] = self.by_call.get(caller.f_code.co_name + suffix, NEVER_TRUE)
        seen, step = self.by_call[key]
        passed = amount.times_passed(at)
        if passed > seen:
            self.by_call[key] = (passed, int(at.steps))
        return passed > seen or step == at.steps
