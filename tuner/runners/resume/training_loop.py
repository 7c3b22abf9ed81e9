"""Follows the loop of code that calls `get_checkpoint` and `report`, from inside its process.

The rule: a resumed loop has to arrive at a state that the undisturbed loop was in. That is the top of the pass after
the checkpoint's report or, for a loop that reports before it trains, that same report again. What training has changed
is noted at both places. Generators and plain values are put back, and all else has to match. So has the data
that the setup has made, and that training has left alone.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from tuner.runners.resume.generators import (
    States,
    find_generators,
    global_generators,
    is_library,
    set_states,
    states_of,
)
from tuner.runners.resume.gradients import watch_steps
from tuner.runners.resume.loops import Loop, LoopTracer, callers, find_loop, loops_of, spent_variables
from tuner.runners.resume.marks import dividing_time, mark_arrival
from tuner.runners.resume.state import AWAITS_NEXT_PASS, NOT_EXACT, ResumeState
from tuner.runners.resume.variables import Scopes, Snapshot, Variables, named, parts_of

if TYPE_CHECKING:  # a script that reports imports this module, and should start quickly
    from tuner.runners.resume.forks import Takeover


@dataclass(frozen=True)
class Moment:
    """The loop's state at a report, or at the top of a pass."""

    variables: Snapshot
    generators: States


@dataclass(frozen=True)
class Entry:
    """The state in which a loop was entered, and the part of that which every setup should give."""

    variables: Snapshot
    setup: Snapshot


def has_other_ranks() -> bool:
    """Returns whether this process is one of several that train together."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_world_size() > 1)
    return os.environ.get("WORLD_SIZE", "1") != "1"


def _prefix(frame: FrameType) -> str:
    """Returns what the paths of a frame's own variables start with."""
    code = frame.f_code
    return f"{os.path.basename(code.co_filename) if code.co_name == '<module>' else code.co_name}:"


def _scopes(frames: list[FrameType]) -> Scopes:
    scopes = {f"{os.path.basename(frame.f_code.co_filename)}:": frame.f_globals for frame in frames}
    return scopes | {_prefix(frame): frame.f_locals for frame in frames}


def _users_frames(frame: FrameType) -> list[FrameType]:
    return [caller for caller in callers(frame) if not is_library(caller.f_code.co_filename)]


def variables_of(loop: Loop, frame: FrameType, *, is_thorough: bool = False) -> Variables:
    """Returns what one pass of the loop leaves to the next."""
    overwritten = {_prefix(frame) + name for name in loop.overwritten}
    return Variables(_scopes(_users_frames(frame)), lambda path, _: path in overwritten, is_thorough=is_thorough)


def _generators(frame: FrameType) -> dict[str, Any]:
    scopes = _scopes(list(callers(frame))).items()
    roots = {prefix + name: value for prefix, variables in scopes for name, value in list(variables.items())}
    return find_generators({path: value for path, value in roots.items() if ":__" not in path})


def _write_back(frame: FrameType) -> None:
    if sys.version_info < (3, 13):  # where a function's `f_locals` is a copy
        for caller in _users_frames(frame):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(caller), ctypes.c_int(0))


def _setup_to_check(saved: Snapshot, now: Snapshot, frame: FrameType) -> Snapshot:
    """Returns the part of the first setup that this one has too, and that the code may still read."""
    spent = {_prefix(caller) + name for caller in _users_frames(frame) for name in spent_variables(caller)}
    shared = set(saved.digests) & set(now.digests) | set(saved.values) & set(now.values)
    return saved.only({path for path in shared if f"{path.partition(':')[0]}:{parts_of(path)[0]}" not in spent})


class TrainingLoop:
    """Gives each checkpoint what a resume needs besides, and makes sure of a resume.

    Args:
        saved: What came with the checkpoint that the code has just been given. It is empty on a fresh start.
        frame: Where the code has asked for that.
        on_next_pass: Takes the state for the latest report's checkpoint, and may raise to end the trial.
        takeover: What follows the resume, if the checkpoint is another trial's.
    """

    def __init__(
        self,
        saved: ResumeState,
        frame: FrameType,
        on_next_pass: Callable[[ResumeState], None],
        takeover: Takeover | None = None,
    ) -> None:
        self._takeover = takeover
        self._on_next_pass = on_next_pass
        self._asked_at = {caller.f_code: caller.f_lasti for caller in callers(frame)}
        self._thread = threading.get_ident()
        self._owed = saved if saved.get("loop") else None  # until the code has arrived at its checkpoint's state
        self._is_resumed = bool(self._owed)
        self._missed: list[str] = []  # what differed at the top of the loop
        self._counters: list[str] = saved.get("counters", [])  # they tell which pass it is, so they are never set
        self._changed: set[str] = set()  # the paths that training has changed, in this attempt or before
        self._entries: dict[str, Entry] = {}  # of each loop that may turn out to be the one, by its name
        self._start: Entry | None = None
        self._first_setup = Snapshot(**saved["setup"]) if "setup" in saved else None
        self._own_setup: Snapshot | None = None  # of a fork, whose checkpoint came with another config's
        self._latest: tuple[Moment, Moment] | None = None  # a report, and the top of the pass after it
        self._reported_at: float | None = None
        self._repeats_its_report = False
        self._awaiting_site: object = None  # of the report after which the loop has not come round yet
        self._sites_within_a_pass: set[object] = set()
        self._has_pass_without_pause = False
        self._tracer: LoopTracer | None = None

        watch_steps()
        if not has_other_ranks():  # so that even a script that sets no seed splits its data as before
            set_states(global_generators(), saved.get("first_generators", {}))
        self._first_generators = states_of(global_generators())
        if self._owed:
            self._tracer = LoopTracer(self._saved_loop, self._on_resumed_entry)
        else:
            set_states(_generators(frame), saved.get("generators", {}))
            self._tracer = LoopTracer(self._unseen_loops, self._on_entry)

    def on_report(self, frame: FrameType, *, has_checkpoint: bool) -> ResumeState | None:
        """Returns what goes with a report, or None if it only repeats the one that the code has resumed from."""
        self.close()
        self._sites_within_a_pass.add(self._awaiting_site)
        self._awaiting_site = None
        found = find_loop(frame, self._asked_at) if threading.get_ident() == self._thread else None
        state: ResumeState = {}
        if self._owed:
            saved, self._owed = self._owed, None
            if found and self._is_repeat(saved, *found):
                return None
            state["difference"] = self._difference()
        if not has_checkpoint:
            return state
        self._reported_at = dividing_time()
        if found:
            return state | self._state_at_report(frame, *found)
        if has_other_ranks():
            return state | NOT_EXACT
        generators = self._used(states_of(_generators(frame)))
        return state | ({"generators": generators, "first_generators": self._first_generators} if generators else {})

    def close(self) -> None:
        """Stops tracing the code."""
        if self._tracer:
            self._tracer.stop()

    # The start of training, against which its changes are told from those of a setup, such as a temporary path.

    def _unseen_loops(self, frame: FrameType) -> list[Loop]:
        code = frame.f_code
        if is_library(code.co_filename) or str(frame.f_globals.get("__name__")).startswith("tuner."):
            return []
        return [loop for loop in loops_of(code) if str(loop.name) not in self._entries]

    def _on_entry(self, loop: Loop, frame: FrameType) -> Variables:
        watch_steps()
        variables = variables_of(loop, frame)
        self._entries[str(loop.name)] = Entry(variables.snapshot, variables.setup())
        if loop.calls_report:
            self.close()
        return variables

    # A resume.

    def _saved_loop(self, frame: FrameType) -> list[Loop]:
        if not self._owed or frame.f_code.co_qualname != self._owed["loop"][1]:
            return []
        return [loop for loop in loops_of(frame.f_code) if loop.name == self._owed["loop"]]

    def _on_resumed_entry(self, loop: Loop, frame: FrameType) -> None:
        assert self._owed
        variables = self._on_entry(loop, frame)
        self.close()
        if "at_next_pass" in self._owed:
            self._missed = self._arrive(self._owed, "at_next_pass", loop, frame, variables)
            if not self._missed:
                self._owed = None

    def _is_repeat(self, saved: ResumeState, loop: Loop, frame: FrameType) -> bool:
        """Returns whether the code has arrived at its checkpoint's own report."""
        if loop.name != saved["loop"] or "at_report" not in saved:
            return False
        missed = self._arrive(saved, "at_report", loop, frame, variables_of(loop, frame))
        counters = set(self._counters)
        trains_after_report = saved["at_report"]["digests"] != saved.get("at_next_pass", {}).get("digests")
        if not self._missed or (trains_after_report and counters & set(self._missed) and not counters & set(missed)):
            self._missed = missed  # the message is about the place at which the counters were right
        return not missed

    def _arrive(self, saved: ResumeState, place: str, loop: Loop, frame: FrameType, variables: Variables) -> list[str]:
        """Puts back what can be, if the code is at this place of its checkpoint. Returns the paths that differ."""
        expected = Snapshot(saved[place]["values"], saved[place]["digests"])
        expected_generators = saved[place]["generators"]
        if self._bounds(loop) != saved.get("bounds"):  # as in `for _ in range(epochs - done)`, which counts anew
            expected = expected.only(set(expected.paths) - {_prefix(frame) + name for name in loop.unread_targets})
        self._changed |= set(expected.paths)
        missed = expected.only({*expected.digests, *self._counters}).differences(variables.snapshot)
        if self._first_setup:
            setup_now = variables.setup()
            setup = _setup_to_check(self._first_setup, setup_now, frame)
            missed += Snapshot(digests=setup.digests).differences(setup_now)
            if not has_other_ranks():  # a float may be a duration, so it is put back rather than compared
                expected.values = setup.values | expected.values
        if has_other_ranks():  # those are out of reach, and have to stay in step with this one
            now = states_of(_generators(frame))
            missed += [path for path, state in expected_generators.items() if now.get(path) != state]
        elif not missed or place == "at_next_pass":
            set_states(_generators(frame), expected_generators)
        # The right pass gets its values even if something else differs, so that it lives to make its report.
        is_right_pass = not missed or (self._counters and set(missed).isdisjoint(self._counters))
        if is_right_pass and (self._takeover or not saved.get("is_forked")):  # or else a fork's follow from its config
            if not has_other_ranks():
                variables = variables.restore(expected)
                _write_back(frame)
            missed = missed or expected.differences(variables.snapshot)
            if self._takeover:
                self._take_over(self._takeover, expected, loop, frame)
        if not missed:
            mark_arrival(saved[place].get("time"))
        return missed

    def _take_over(self, takeover: Takeover, inherited: Snapshot, loop: Loop, frame: FrameType) -> None:
        """Gives a fork its own values, and the setup that it would have had if it had started afresh."""
        setup = takeover.retuning.new.setup
        self._own_setup = setup.only(set(setup.paths) - set(inherited.paths))
        variables = variables_of(loop, frame)  # anew, since a frame takes its variables back only once for each look
        floats = _setup_to_check(self._own_setup, variables.setup(), frame).values
        takeover.retuning.apply(variables.restore(Snapshot(floats)), trained=inherited.values)
        _write_back(frame)
        takeover.then(lambda: variables_of(loop, frame, is_thorough=True))

    def _bounds(self, loop: Loop) -> dict[str, Any]:
        """Returns the values from which a `for` has worked out its passes, if its own counter is never read."""
        entry = self._entries.get(str(loop.name), self._start)
        if not (entry and loop.unread_targets):
            return {}
        return {path: value for path, value in entry.variables.values.items() if loop.bounds.issuperset(parts_of(path))}

    def _difference(self) -> str:
        if not self._missed:
            return "A resumed trial reports before it enters its training loop. Make that report only on a fresh start."
        if counters := [path for path in self._missed if path in self._counters]:
            return (
                f"A resumed loop does not start at the pass after its checkpoint, to judge by {named(counters)}. "
                "Save the number of the next pass, and start the loop's range there. Do not skip passes in the loop's "
                "body, or train in the generator that it runs over."
            )
        if self._first_setup and (data := [path for path in self._missed if path in self._first_setup.digests]):
            return (
                f"The code before the loop gives a resumed trial other values in {named(data)}. Make them in the "
                "same way with and without a checkpoint, from the same random numbers, or save them in it."
            )
        generators = " With several ranks, that goes for each one's random generators too." if has_other_ranks() else ""
        return (
            f"A resumed trial differs from an undisturbed one in {named(self._missed)}. Save that in the checkpoint "
            f"and load it, and do not change it between the save and the loop's next pass.{generators}"
        )

    # A checkpoint.

    def _state_at_report(self, frame: FrameType, loop: Loop, loop_frame: FrameType) -> ResumeState:
        site = tuple((caller.f_code, caller.f_lasti) for caller in callers(frame))

        def watched(traced: FrameType) -> list[Loop]:
            if traced is loop_frame and traced.f_lineno > loop.last_line:
                self.close()
            return [loop] if traced is loop_frame else []

        if site in self._sites_within_a_pass:
            if self._has_pass_without_pause:
                obstacle = (
                    "The training loop reports its checkpoints only in the middle of a pass, where no trial can "
                    "resume. Report one at the end of each pass of the outermost loop, or use one loop over steps."
                )
                return NOT_EXACT | {"obstacle": obstacle}
            if not self._latest and not self._is_resumed:
                self._tracer = LoopTracer(watched, self._on_top_without_pause)
            return NOT_EXACT
        self._start = self._start or self._entries.get(str(loop.name))
        at_report = self._moment(loop, loop_frame)
        if iterators := at_report.variables.iterators:
            obstacle = (
                f"The training loop keeps its place in {named(iterators)}, which no checkpoint holds. Make a new "
                "iterator for each pass, and do without persistent_workers."
            )
            return NOT_EXACT | {"obstacle": obstacle}
        if self._latest:
            # If the weights move only after the report, a pause need not wait for a whole pass to learn it again.
            before, top = (moment.variables.digests for moment in self._latest)
            self._repeats_its_report |= before != top == at_report.variables.digests
        if self._repeats_its_report:
            return self._state(loop, at_report=at_report)
        self._awaiting_site = site
        self._tracer = LoopTracer(watched, lambda *_: self._on_top(at_report, loop, loop_frame))
        return AWAITS_NEXT_PASS

    def _on_top_without_pause(self, *_: object) -> None:
        self.close()
        self._has_pass_without_pause = True

    def _on_top(self, at_report: Moment, loop: Loop, frame: FrameType) -> None:
        self.close()
        self._awaiting_site = None
        at_top = self._moment(loop, frame)
        self._latest = at_report, at_top
        self._has_pass_without_pause = False
        moved = at_top.variables.differences(at_report.variables)
        if loop.targets:
            self._counters = sorted(_prefix(frame) + name for name in loop.targets)
        else:  # the whole numbers that have gone on since the report. Attributes count if no array shows the place
            numbers = [path for path in moved if type(at_top.variables.values.get(path)) is int]
            variables = [path for path in numbers if path.removeprefix(_prefix(frame)).isidentifier()]
            self._counters = numbers if at_top.variables.digests == at_report.variables.digests else variables
        self._counters = sorted({*self._counters, *(_prefix(frame) + name for name in loop.unread_targets)})
        places = {"at_report": at_report, "at_next_pass": at_top}
        if at_top.variables.iterators:
            del places["at_next_pass"]
        elif not moved:  # nothing follows the report, so a resume cannot come to it again
            del places["at_report"]
        self._on_next_pass(self._state(loop, **places))

    def _moment(self, loop: Loop, frame: FrameType) -> Moment:
        now = variables_of(loop, frame).snapshot
        # A library's loop has no known start. Its plain values are then the library's business.
        self._changed.update(now.differences(self._start.variables) if self._start else now.digests)
        return Moment(now, states_of(_generators(frame)))

    def _used(self, generators: States) -> States:
        return {path: state for path, state in generators.items() if state != self._first_generators.get(path)}

    def _state(self, loop: Loop, **moments: Moment) -> ResumeState:
        state: ResumeState = {"loop": loop.name, "counters": self._counters, "first_generators": {}}
        state["bounds"] = self._bounds(loop)
        if setup := self._first_setup or self._own_setup or (self._start and self._start.setup):
            unchanged = setup.only(set(setup.paths) - self._changed)
            state["setup"] = {"values": unchanged.values, "digests": unchanged.digests}
        for place, moment in moments.items():
            changed = moment.variables.only(self._changed.union(self._counters))
            used = self._used(moment.generators)
            state[place] = {"values": changed.values, "digests": changed.digests, "generators": used}
            state[place]["time"] = self._reported_at if place == "at_report" else dividing_time()
            state["first_generators"] |= {path: first for path, first in self._first_generators.items() if path in used}
        return state
