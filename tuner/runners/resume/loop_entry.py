"""Finds the training loop around a call of `report`, and notices when a resumed trial enters that loop again.

Resumed code builds its model and splits its data as it did at its start, with the same random numbers. So its
generators may get their saved states only where it begins to train.
"""

from __future__ import annotations

import dis
import os
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

LoopName = list[Any]  # a file, a function, and which of the function's loops it is

_NEVER_FALLS_THROUGH = ("RETURN_", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame and those that have called it, less tuner's own, up to where a trial's function was called."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("tuner.runners.function"):
            return
        if not module.startswith("tuner."):
            yield frame
        frame = frame.f_back


def reachable(code: CodeType, after: int = -1) -> list[dis.Instruction]:
    """Returns the instructions that can follow an offset, in their order, without an exception or a jump back."""
    found = []
    targets = set()
    falls_through = True
    for instruction in dis.get_instructions(code):
        if instruction.offset <= after or not (falls_through or instruction.offset in targets):
            continue
        found.append(instruction)
        falls_through = not instruction.opname.startswith(_NEVER_FALLS_THROUGH)
        if instruction.opcode in dis.hasjrel:
            targets.add(instruction.argval)
    return found


@lru_cache(maxsize=256)
def loops_of(code: CodeType) -> list[range]:
    """Returns the offsets of each loop's instructions, outer loops first. A loop is what a backward jump spans."""
    # Handlers of exceptions jump backwards too, so only what runs without an exception counts.
    jumps = [instruction for instruction in reachable(code) if instruction.opcode in dis.hasjrel]
    ends = {jump.argval: jump.offset for jump in jumps if jump.argval < jump.offset}
    return [range(start, end + 1) for start, end in sorted(ends.items())]


def _function_name(code: CodeType) -> list[str]:
    return [os.path.basename(code.co_filename), code.co_qualname]


def find_loop(frame: FrameType, before: dict[CodeType, int]) -> tuple[LoopName, FrameType] | None:
    """Returns the outermost loop that a call is in, and the loop's frame.

    Args:
        frame: Where the call is.
        before: Where each function stood at a call that comes before the loop. A loop around that does not count.
    """
    for caller in reversed(list(callers(frame))):
        code = caller.f_code
        for index, loop in enumerate(loops_of(code)):
            if caller.f_lasti in loop and before.get(code, -1) not in loop:
                return [*_function_name(code), index], caller
    return None


class LoopWatcher:
    """Traces this thread until it enters a loop, and then calls a function with the loop's frame."""

    def __init__(self, name: LoopName, on_entry: Callable[[FrameType], None]) -> None:
        *self._function, self._index = name
        self._on_entry = on_entry
        self._earlier_tracer = sys.gettrace()
        self._is_watching = True
        for frame in callers(sys._getframe()):
            if self._is_the_function(frame.f_code):
                frame.f_trace = self._on_line
        sys.settrace(self._on_call)

    def stop(self) -> None:
        """Stops tracing, which slows Python down."""
        if self._is_watching and sys.gettrace() == self._on_call:
            sys.settrace(self._earlier_tracer)
        self._is_watching = False

    def _is_the_function(self, code: CodeType) -> bool:
        if code.co_qualname != self._function[1]:
            return False
        return _function_name(code) == self._function and self._index < len(loops_of(code))

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if self._is_the_function(frame.f_code) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event != "line" or not self._is_watching:
            return self._on_line
        loop = loops_of(frame.f_code)[self._index]
        # A `for` line starts before the loop's first instruction, with what the loop iterates over.
        first_line = next(line for start, end, line in frame.f_code.co_lines() if start <= loop.start < end)
        if frame.f_lineno == first_line or frame.f_lasti in loop:
            self.stop()
            self._on_entry(frame)
        return self._on_line
