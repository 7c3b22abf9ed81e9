"""Tells whether a function's report is a place to pause.

A resumed function enters its loop at the top. So it skips the rest of the loop's body, and it loses what only the loop
knew, such as its place in an iterator.
"""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

from tuner.runners.resume.generators import is_library
from tuner.runners.resume.loop_entry import callers, loops_of, reachable

Observer = Callable[[], Any]  # returns what must not change

_OUTPUT = ("print", "logger", "logging", "os", "shutil", "sys", "time")  # a line that starts with one trains nothing
_VARIABLE_OPERATIONS = ("_FAST", "_DEREF", "_GLOBAL", "_NAME")


class Rest(NamedTuple):
    """What can run between a report and the loop's next pass, in one function.

    Attributes:
        calls: The offsets of the instructions that call something or go on with an inner loop.
        updates_a_variable: Whether it has the like of `lr *= 0.9`, or a count under a condition, as patience is.
    """

    calls: frozenset[int]
    updates_a_variable: bool


@lru_cache(maxsize=256)
def _rest_of(code: CodeType, offset: int, loop: range) -> Rest:
    calls = set()
    first_names: dict[int, str] = {}
    is_conditional = False
    updates_a_variable = False
    top_line = next((line for start, end, line in code.co_lines() if start <= loop.start < end), None) or 0
    for instruction in reachable(code, after=offset):
        if instruction.offset not in loop:
            break
        operation = instruction.opname
        line = (instruction.positions and instruction.positions.lineno) or 0
        if 0 < line < top_line:  # the condition of a `while`, which a resume tests too
            continue
        if operation.startswith("LOAD") and any(kind in operation for kind in _VARIABLE_OPERATIONS):
            first_names.setdefault(line, instruction.argval)
        is_call = operation.startswith("CALL") and line in first_names  # leaving a `with` block names nothing
        repeats = instruction.opcode in dis.hasjrel and loop.start < instruction.argval <= offset
        if repeats or (is_call and first_names[line] not in _OUTPUT):
            calls.add(instruction.offset)
        is_conditional |= "JUMP" in operation and "_IF_" in operation
        if operation == "BINARY_OP" and instruction.argrepr.endswith("="):
            updates_a_variable |= is_conditional or instruction.argrepr != "+="
    return Rest(frozenset(calls), updates_a_variable)


@lru_cache(maxsize=256)
def _carried(code: CodeType, loop: range) -> dict[str, bool]:
    """Returns the variables that a loop reads before it assigns them, and whether it shuffles each."""
    carried: dict[str, bool] = {}
    assigned = set()
    body = [instruction for instruction in reachable(code) if instruction.offset in loop]
    body = [instruction for instruction in body if instruction.opname != "PUSH_NULL"]
    for earlier, instruction in itertools.pairwise([body[-1], *body]):
        if not any(kind in instruction.opname for kind in _VARIABLE_OPERATIONS):
            continue
        # From Python 3.13, one instruction may name two variables.
        name = instruction.argval[0] if isinstance(instruction.argval, tuple) else instruction.argval
        if instruction.opname.startswith("STORE"):
            assigned.add(name)
        elif name not in assigned:
            is_shuffled = earlier.argval == "shuffle" and "_FAST" not in earlier.opname
            carried[name] = carried.get(name, False) or is_shuffled
    return carried


def _is_under_way(value: Any) -> bool:
    if type(value) is GeneratorType:
        return bool(value.gi_suspended)
    if type(value).__module__ == "torch.utils.data.dataloader" and hasattr(value, "_num_yielded"):
        return bool(value._num_yielded)
    return type(value) is itertools.cycle


def lost_variable(frame: FrameType, loop: range) -> str | None:
    """Says which variable a loop carries from pass to pass that no checkpoint would hold, if there is one."""
    if is_library(frame.f_code.co_filename):
        return None
    variables = frame.f_globals | dict(frame.f_locals)
    for name, is_shuffled in _carried(frame.f_code, loop).items():
        value = variables.get(name)
        if _is_under_way(value):
            return f"its loop keeps a place in the iterator `{name}`"
        if is_shuffled and (isinstance(value, list) or hasattr(type(value), "__array__")):
            return f"its loop shuffles `{name}` from the order that the pass before has left"
    return None


class RestWatcher:
    """Watches the rest of the loop's body after each report, to see whether a resume could skip it.

    Attributes:
        harmless_calls: Those that have run after a report and changed nothing, by their function and offset.
        has_seen_training: Whether the rest has ever changed what the training depends on.
    """

    def __init__(self) -> None:
        self.harmless_calls: set[str] = set()
        self.has_seen_training = False
        self._stop: Callable[[], None] | None = None

    def is_skippable(
        self, frame: FrameType, loop_frame: FrameType, loop: range, make_observer: Callable[[], Observer]
    ) -> bool:
        """Returns whether all that may follow this report is known to be harmless, and watches it run.

        Args:
            frame: Where the report is made.
            loop_frame: The frame of the training loop.
            loop: The offsets of the loop's instructions.
            make_observer: Is called only if there is something to watch.
        """
        offsets = {}
        calls = set()
        for caller in callers(frame):
            code = caller.f_code
            if not is_library(code.co_filename):
                offsets[caller] = caller.f_lasti
                rest = _rest_of(code, caller.f_lasti, loop if caller is loop_frame else range(-1, len(code.co_code)))
                self.has_seen_training |= rest.updates_a_variable
                calls |= {f"{code.co_qualname}:{offset}" for offset in rest.calls}
            if caller is loop_frame:
                break
        if calls and not self.has_seen_training:
            self._watch(calls, offsets, loop_frame, loop, make_observer())
        return not self.has_seen_training and calls <= self.harmless_calls

    def stop(self) -> None:
        """Stops tracing, which slows Python down."""
        if self._stop:
            self._stop()
        self._stop = None

    def _watch(
        self, calls: set[str], offsets: dict[FrameType, int], loop_frame: FrameType, loop: range, observe: Observer
    ) -> None:
        before = observe()
        seen: set[str] = set()
        earlier_tracers = {frame: frame.f_trace for frame in (*offsets, loop_frame)}
        earlier_tracer = sys.gettrace()

        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            code = frame.f_code
            if frame is loop_frame and (event == "return" or not loop.start < frame.f_lasti < loop.stop):
                self.stop()
                self.has_seen_training |= observe() != before
                self.harmless_calls |= seen & calls
            elif event == "opcode":
                seen.add(f"{code.co_qualname}:{frame.f_lasti}")
            elif event == "line" and frame in offsets:
                is_at_a_top = any(frame.f_lasti == inner.start for inner in loops_of(code))
                if frame.f_lasti < offsets[frame] and not is_at_a_top:  # the report was within an epoch
                    self.stop()
                    self.has_seen_training = True

        def stop() -> None:
            sys.settrace(earlier_tracer)
            for frame, tracer in earlier_tracers.items():
                frame.f_trace = tracer
                frame.f_trace_opcodes = False

        self._stop = stop
        for frame in earlier_tracers:
            frame.f_trace = on_event
            frame.f_trace_opcodes = True
        sys.settrace(lambda *_: None)
