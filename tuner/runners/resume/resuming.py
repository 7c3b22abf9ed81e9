"""Makes a resume exact for code with its own loop, from inside that code's process."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tuner.runners.resume.generators import (
    States,
    find_generators,
    find_instances,
    global_generators,
    set_states,
    states_of,
)
from tuner.runners.resume.lineage import Lineage
from tuner.runners.resume.loop_entry import LoopWatcher, callers, find_loop, loops_of
from tuner.runners.resume.loop_rest import RestWatcher, lost_variable
from tuner.runners.resume.state import ResumeState, read_resume_state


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


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Returns the variables of a frame and of its callers."""
    roots: dict[str, Any] = {}
    for caller in callers(frame):
        scopes = {caller.f_code.co_name: caller.f_locals, os.path.basename(caller.f_code.co_filename): caller.f_globals}
        for scope, variables in scopes.items():
            roots |= {f"{scope}:{name}": value for name, value in list(variables.items()) if not name.startswith("__")}
    return roots


def _generators_of(frame: FrameType) -> dict[str, Any]:
    return find_generators(_variables_of(frame))


def _progress_of(updater: Any) -> Any:
    """Returns what changes when one of torch's optimizers or schedulers steps, or its rates are set."""
    if not hasattr(updater, "param_groups"):
        return getattr(updater, "last_epoch", None)
    return [(str(group.get("lr")), [tensor._version for tensor in group["params"]]) for group in updater.param_groups]


def _observer(frame: FrameType, generators: dict[str, Any]) -> Callable[[], Any]:
    """Returns a function whose value changes when the code draws a random number or trains."""
    updaters = {}
    if optim := sys.modules.get("torch.optim"):
        updaters = find_instances(_variables_of(frame), (optim.Optimizer, optim.lr_scheduler.LRScheduler))
    return lambda: (states_of(generators), [_progress_of(updater) for updater in updaters.values()])


def _has_other_ranks() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_world_size() > 1)
    return os.environ.get("WORLD_SIZE", "1") != "1"


class Resumer:
    """What one attempt's code has asked for so far, and what its resume still owes it."""

    def __init__(self) -> None:
        self.lineage = Lineage()
        # Saves into a folder the model of a callback's training that has ended without giving the objective.
        self.save_unscored_model: Callable[[Path], object] | None = None
        self._trainings = 0
        self._resumed_training = 0
        self._first_states: States | None = None  # of the global generators, at the first `get_checkpoint`
        self._asked_at: dict[CodeType, int] = {}
        self._thread = 0
        self._watcher: LoopWatcher | None = None
        self._rest = RestWatcher()
        self._has_explained = False

    @property
    def is_catching_up(self) -> bool:
        """Whether the code is repeating the trainings before its checkpoint's, whose reports are on record."""
        return self._trainings < self._resumed_training

    def start_training(self, folder: Path | None) -> Training:
        """Counts a callback's training, and gives it the checkpoint if that is its own.

        Earlier trainings run again, since the code may use their models in any way.
        """
        self._trainings += 1
        self.save_unscored_model = None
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
        self._rest.harmless_calls = set(state.get("harmless_calls", ()))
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
        loop = find_loop(frame, self._asked_at) if threading.get_ident() == self._thread else None
        name, loop_frame = loop or (None, frame)
        generators = _generators_of(loop_frame)
        if name and not self._can_pause(frame, loop_frame, loops_of(loop_frame.f_code)[name[-1]], generators):
            return {"is_exact": False}
        state: ResumeState = {}
        if self._rest.harmless_calls:
            state["harmless_calls"] = sorted(self._rest.harmless_calls)
        if used := {path: now for path, now in states_of(generators).items() if now != first.get(path)}:
            first_states = {path: first[path] for path in used if path in first}
            state |= {"loop": name, "states": used, "first_states": first_states}
        return state or None

    def close(self) -> None:
        """Stops tracing the code."""
        self._rest.stop()
        if self._watcher:
            self._watcher.stop()

    def _can_pause(self, frame: FrameType, loop_frame: FrameType, loop: range, generators: dict[str, Any]) -> bool:
        reason = lost_variable(loop_frame, loop)
        if not reason and self._rest.is_skippable(frame, loop_frame, loop, lambda: _observer(loop_frame, generators)):
            return True
        if self._rest.has_seen_training:
            reason = "its loop's body goes on training or drawing random numbers after tuner.report"
        if reason and not self._has_explained:
            self._has_explained = True
            print(f"tuner: This trial is not paused, since {reason}. A resume would differ.", file=sys.stderr)
        return False
