"""Notes where a resumed loop joins the one that made its checkpoint, so that what both have logged counts once."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from types import FrameType

from tuner.core.tracking import RESUMES_VARIABLE
from tuner.runners.resume.loops import Loop
from tuner.runners.resume.state import ResumeState
from tuner.runners.resume.training_loop import Moment, TrainingLoop
from tuner.runners.resume.variables import Variables


def _dividing_time() -> float:
    """Returns a time after all that has been logged and before all that will be, even in whole milliseconds."""
    now = time.time()
    time.sleep(0.001)
    return now


class MarkedLoop(TrainingLoop):
    """Stores with a checkpoint when the loop was at each place to resume, and notes when it is there again."""

    _reported_at = 0.0

    def on_report(self, frame: FrameType, *, has_checkpoint: bool) -> ResumeState | None:
        if has_checkpoint:
            self._reported_at = _dividing_time()
        return super().on_report(frame, has_checkpoint=has_checkpoint)

    def _state(self, loop: Loop, **moments: Moment) -> ResumeState:
        times = {"at_report": self._reported_at, "at_next_pass": _dividing_time()}
        return super()._state(loop, **moments) | {"times": times}

    def _arrive(self, saved: ResumeState, place: str, loop: Loop, frame: FrameType, variables: Variables) -> list[str]:
        missed = super()._arrive(saved, place, loop, frame, variables)
        if not missed and "times" in saved:
            # A full disk is no reason to fail the trial here.
            with suppress(OSError), open(os.environ[RESUMES_VARIABLE], "a") as file:
                print(saved["times"][place], _dividing_time(), file=file)
        return missed
