"""Makes a resume exact for code with its own loop, from inside that code's process."""

from __future__ import annotations

import os
import sys
import threading
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tuner.runners.generators import States, find_generators, global_generators, set_states, states_of
from tuner.runners.lineage import Lineage
from tuner.runners.loop_entry import LoopWatcher, callers, find_loop
from tuner.runners.resume_state import ResumeState, read_resume_state


class Training(NamedTuple):
    """One `fit` or `train` under a callback.

    Attributes:
        number: Which of the trial's trainings it is, from 1.
        checkpoint: The folder that it resumes from.
        state: What came with that checkpoint.
    """

    number: int
    checkpoint: Path | None
    state: ResumeState


def _generators_of(frame: FrameType) -> dict[str, Any]:
    """Returns the global generators, and those that the variables of a frame and of its callers lead to."""
    roots: dict[str, Any] = {}
    for caller in callers(frame):
        scopes = {caller.f_code.co_name: caller.f_locals, os.path.basename(caller.f_code.co_filename): caller.f_globals}
        for scope, variables in scopes.items():
            roots |= {f"{scope}:{name}": value for name, value in list(variables.items()) if not name.startswith("__")}
    return find_generators(roots)


def _has_other_ranks() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_world_size() > 1)
    return os.environ.get("WORLD_SIZE", "1") != "1"


class Resumer:
    """What one attempt's code has asked for so far, and what its resume still owes it."""

    def __init__(self) -> None:
        self.lineage = Lineage()
        self._trainings = 0
        self._resumed_training = 0
        self._first_states: States | None = None  # of the global generators, at the first `get_checkpoint`
        self._asked_at: dict[CodeType, int] = {}
        self._thread = 0
        self._watcher: LoopWatcher | None = None

    @property
    def is_catching_up(self) -> bool:
        """Whether the code is repeating the trainings before its checkpoint's, whose reports are on record."""
        return self._trainings < self._resumed_training

    def start_training(self, folder: Path | None) -> Training:
        """Counts a callback's training, and gives it the checkpoint if that is its own.

        Earlier trainings run again, since the code may use their models in any way.
        """
        self._trainings += 1
        if folder is None:
            return Training(self._trainings, None, {})
        state = read_resume_state(folder)
        self._resumed_training = state.get("training", 1)
        if self._trainings != self._resumed_training:
            return Training(self._trainings, None, {})
        self.lineage = Lineage(**state.get("lineage", {}))
        return Training(self._trainings, folder, state)

    def on_get_checkpoint(self, folder: Path | None, frame: FrameType) -> None:
        """Arranges that the generators go on from the checkpoint, as soon as the code enters its training loop."""
        if self._first_states is not None:
            return
        self._asked_at = {caller.f_code: caller.f_lasti for caller in callers(frame)}
        self._thread = threading.get_ident()
        state = read_resume_state(folder) if folder else {}
        if "first_states" in state:  # so that even a script that sets no seed splits its data as before
            set_states(global_generators(), state["first_states"])
        self._first_states = states_of(global_generators())
        if "first_states" not in state:
            return
        if state["loop"]:
            self._watcher = LoopWatcher(state["loop"], lambda loop: set_states(_generators_of(loop), state["states"]))
        else:
            set_states(_generators_of(frame), state["states"])

    def state_at_report(self, frame: FrameType) -> ResumeState | None:
        """Returns the states of the generators that the code has used, if it is code that resumes."""
        self.close()
        first = self._first_states
        # The other ranks' generators are out of reach, and may have to stay in step with this one's.
        if first is None or _has_other_ranks():
            return None
        name = None
        if threading.get_ident() == self._thread and (loop := find_loop(frame, self._asked_at)):
            name, frame = loop
        used = {path: state for path, state in states_of(_generators_of(frame)).items() if state != first.get(path)}
        if not used:
            return None
        return {"loop": name, "states": used, "first_states": {path: first[path] for path in used if path in first}}

    def close(self) -> None:
        """Stops waiting for a loop that the code has not entered."""
        if self._watcher:
            self._watcher.stop()
