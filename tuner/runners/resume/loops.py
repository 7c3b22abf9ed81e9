"""Finds the training loop around a call of `report`, and notices when the code is at the top of that loop."""

from __future__ import annotations

import dis
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

_NEVER_FALLS_THROUGH = ("RETURN_", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_VARIABLE_ACCESS = re.compile(r"(LOAD|STORE)_(?:FAST(?!_AND_CLEAR)|DEREF|CLOSURE|GLOBAL|NAME)")


@dataclass(frozen=True)
class Loop:
    """A loop that is inside no other loop of its function.

    Attributes:
        name: Its file, its function, and which of the function's loops it is. Another process finds it by that.
        offsets: Those of its instructions.
        tops: The offsets at which a pass begins, once a `for` has assigned its targets.
        last_line: That of its body.
        targets: The variables that a `for` assigns and the body reads.
        unread_targets: Those that it does not read, such as `_`.
        bounds: The names in what a `for` runs over, such as `range` and `epochs`.
        overwritten: The variables that each pass assigns before it reads them, so that no pass leaves them to the next.
        calls_report: Whether its own body mentions `report`.
    """

    name: list[Any]
    offsets: range
    tops: set[int]
    last_line: int
    targets: set[str]
    unread_targets: set[str]
    bounds: set[str]
    overwritten: set[str]
    calls_report: bool


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame and those that have called it, less tuner's own, up to where a trial's function was called."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("tuner.runners.function"):
            return
        if not module.startswith("tuner."):
            yield frame
        frame = frame.f_back


def _names(instruction: dis.Instruction) -> tuple[Any, ...]:
    """Returns the instruction's arguments. From Python 3.13 it may name two variables."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _accesses(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """Returns "LOAD" or "STORE" with each variable that the instruction names."""
    return list(zip(_VARIABLE_ACCESS.findall(instruction.opname), _names(instruction), strict=False))


def _stored(instructions: list[dis.Instruction]) -> set[str]:
    return {name for instruction in instructions for verb, name in _accesses(instruction) if verb == "STORE"}


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


class _Flow:
    """Which instruction of a function can follow which, if nothing is raised."""

    def __init__(self, code: CodeType) -> None:
        self.instructions = list(dis.get_instructions(code))
        self._index = {instruction.offset: index for index, instruction in enumerate(self.instructions)}

    def at(self, offset: int) -> dis.Instruction:
        """Returns the instruction at an offset, without the prefixes of a long argument."""
        index = self._index[offset]
        while self.instructions[index].opname == "EXTENDED_ARG":
            index += 1
        return self.instructions[index]

    def walk(self, start: int, ends_at: Callable[[dis.Instruction], bool]) -> Iterator[dis.Instruction]:
        """Yields the instructions that can be reached from an offset. A `for` is taken to run at least once."""
        waiting = [start]
        seen = set()
        while waiting:
            offset = waiting.pop()
            if offset in seen:
                continue
            seen.add(offset)
            index = self._index[offset]
            instruction = self.instructions[index]
            yield instruction
            if ends_at(instruction):
                continue
            if not instruction.opname.startswith(_NEVER_FALLS_THROUGH):
                waiting += [following.offset for following in self.instructions[index + 1 : index + 2]]
            if instruction.opcode in dis.hasjrel and instruction.opname != "FOR_ITER":
                waiting.append(instruction.argval)
                if self.at(instruction.argval).opname == "FOR_ITER":
                    waiting.append(self.at(instruction.argval).argval)

    def is_live(self, name: str, offset: int) -> bool:
        """Returns whether the code from this offset on may read the variable before it assigns it."""

        def verbs(instruction: dis.Instruction) -> list[str]:
            return [verb for verb, accessed in _accesses(instruction) if accessed == name]

        reached = self.walk(offset, ends_at=lambda instruction: bool(verbs(instruction)))
        return any(verbs(instruction)[:1] == ["LOAD"] for instruction in reached)


def _outer_spans(flow: _Flow) -> list[range]:
    """Returns what backward jumps span. Spans that overlap are one loop: a `continue` may jump to its condition."""
    jumps = [jump for jump in flow.walk(0, ends_at=lambda _: False) if jump.opcode in dis.hasjrel]
    spans: list[range] = []
    for start, end in sorted((jump.argval, jump.offset + 1) for jump in jumps if jump.argval < jump.offset):
        if spans and start in spans[-1]:
            spans[-1] = range(spans[-1].start, max(end, spans[-1].stop))
        else:
            spans.append(range(start, end))
    return spans


def _describe(flow: _Flow, span: range, name: list[Any]) -> Loop:
    body = [instruction for instruction in flow.instructions if instruction.offset in span]
    head = flow.at(span.start)
    before = reversed([instruction for instruction in flow.instructions if instruction.offset < span.start])
    header = list(takewhile(lambda instruction: _line(instruction) >= _line(head), before))
    if head.opname == "FOR_ITER":
        # A tracer hears of whole lines. If the loop has only one, its top is where it starts.
        top = next((instruction.offset for instruction in body if _line(instruction) > _line(head)), span.start)
        tops = {top}
    else:
        # A `while` ends with a copy of its condition, which jumps to the first line of its body.
        top = body[-1].argval
        # If it has only one line, a tracer hears of the first pass where that line starts.
        tops = {top, header[-1].offset} if header and top == span.start else {top}
    live = {variable for variable in _stored(body) if flow.is_live(variable, top)}
    targets = _stored([instruction for instruction in body if instruction.offset < top])
    unread_targets = targets - live if head.opname == "FOR_ITER" else set()
    return Loop(
        name=name,
        offsets=span,
        tops=tops,
        last_line=max(map(_line, body)),
        targets=targets & live,
        unread_targets=unread_targets,
        bounds={name for instruction in header for name in _names(instruction) if isinstance(name, str)},
        overwritten=_stored(body) - live - unread_targets,
        calls_report=any(instruction.argval == "report" for instruction in body),
    )


@lru_cache(maxsize=256)
def loops_of(code: CodeType) -> list[Loop]:
    """Returns a function's outermost loops."""
    flow = _Flow(code)
    function = [os.path.basename(code.co_filename), code.co_qualname]
    return [_describe(flow, span, [*function, index]) for index, span in enumerate(_outer_spans(flow))]


def _names_within(code: CodeType) -> set[str]:
    """Returns the outer names that the functions and classes defined in this code mention."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return {name for nested in inner for name in (*nested.co_names, *nested.co_freevars, *_names_within(nested))}


@lru_cache(maxsize=256)
def _names_ahead(code: CodeType, offset: int) -> set[str]:
    """Returns the variables that the code may read from this offset on."""
    flow = _Flow(code)
    here = max(instruction.offset for instruction in flow.instructions if instruction.offset <= offset)
    ahead = flow.walk(here, ends_at=lambda _: False)
    read = {name for instruction in ahead for verb, name in _accesses(instruction) if verb == "LOAD"}
    return read | _names_within(code)


def spent_variables(frame: FrameType) -> set[str]:
    """Returns the frame's variables that nothing reads from here on, such as a checkpoint that has been loaded."""
    return set(frame.f_locals) - _names_ahead(frame.f_code, frame.f_lasti)


def find_loop(frame: FrameType, before: dict[CodeType, int]) -> tuple[Loop, FrameType] | None:
    """Returns the outermost loop that a call is in, and the loop's frame.

    Args:
        frame: Where the call is.
        before: Where each function stood at a call that comes before the loop. A loop around that does not count.
    """
    for caller in reversed(list(callers(frame))):
        for loop in loops_of(caller.f_code):
            if caller.f_lasti in loop.offsets and before.get(caller.f_code, -1) not in loop.offsets:
                return loop, caller
    return None


class LoopTracer:
    """Traces this thread until it is stopped, and calls a function whenever one of some loops begins a pass.

    Args:
        watched: Returns the loops of a frame that are of interest.
        on_top: Takes the loop and its frame. What it raises is raised in the loop.
    """

    def __init__(self, watched: Callable[[FrameType], list[Loop]], on_top: Callable[[Loop, FrameType], Any]) -> None:
        self.is_running = True
        self._watched = watched
        self._on_top = on_top
        self._earlier_tracer = sys.gettrace()
        for frame in callers(sys._getframe()):
            if watched(frame):
                frame.f_trace = self._on_line
        sys.settrace(self._on_call)

    def stop(self) -> None:
        """Stops tracing, which slows Python down."""
        if self.is_running and sys.gettrace() == self._on_call:
            sys.settrace(self._earlier_tracer)
        self.is_running = False

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if self._watched(frame) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> None:
        loops = self._watched(frame) if self.is_running else []
        if not loops:
            frame.f_trace = None
        for loop in loops:
            if event == "line" and frame.f_lasti in loop.tops:
                self._on_top(loop, frame)
