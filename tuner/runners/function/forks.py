"""Calls a function as far as the top of its training loop, or its next report, to see what its config has done."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from tuner.errors import TaskError
from tuner.planning.attempts import Attempt
from tuner.runners.calls import TrialStopped, listening, resumer
from tuner.runners.code.fresh_modules import FreshCode
from tuner.runners.processes.state import numeric_settings_kept, seed_everything
from tuner.runners.reports.metrics import as_metrics
from tuner.runners.resume.forks import Retuning, Sighting
from tuner.runners.resume.loops import Loop, LoopTracer, loops_of
from tuner.runners.resume.probe import Trained
from tuner.runners.resume.state import ResumeState, read_resume_state
from tuner.runners.resume.training_loop import Takeover, variables_of
from tuner.secrets.placeholders import reveal

NO_LOOP = (
    "its checkpoints do not come from a loop around tuner.report that follows tuner.get_checkpoint(), so a fork could "
    "not be given its own values. Write such a loop"
)
UNDER_CALLBACK = (
    "`method: pbt` does not work under TunerCallback, since the framework would give a fork its parent's values back. "
    "Use `method: auto`, or write a tuner.Task or a loop with tuner.get_checkpoint() and tuner.report"
)


class SetupCalls:
    """Makes those calls for one attempt, and hears their calls of `get_checkpoint` and `report`.

    Args:
        code: The user's.
        folder: The unpacked checkpoint, which names the loop.
        metric: The objective's name.

    Attributes:
        has_loop: Whether it does. If not, there is no place at which to stop a call.
    """

    def __init__(self, code: FreshCode, folder: Path, metric: str) -> None:
        self._metric = metric
        self._code = code
        self._folder = folder
        self._loop = read_resume_state(folder).get("loop")
        self.has_loop = self._loop is not None
        self._seen: Sighting | None = None
        self._difference: str | None = None
        self._training: tuple[Loop, FrameType] | None = None  # the loop that `train` has let go on
        self._score = 0.0

    def set_up(self, attempt: Attempt) -> Sighting:
        """Returns the variables of a fresh start. Nobody listens to it, as outside a search."""

        def watched(frame: FrameType) -> list[Loop]:
            if not self._loop or frame.f_code.co_qualname != self._loop[1]:
                return []
            return [loop for loop in loops_of(frame.f_code) if loop.name == self._loop]

        def call(function: Callable[[], object]) -> None:
            tracer = LoopTracer(watched, self._stop)
            try:
                function()
            finally:
                tracer.stop()

        return self._sighting(attempt, call)

    def load(self, attempt: Attempt, retuning: Retuning) -> Sighting:
        """Returns the variables of a fork that has loaded the checkpoint, and has been given its own values."""
        return self._fork(attempt, Takeover(retuning, self._stop))

    def train(self, attempt: Attempt, retuning: Retuning) -> Trained:
        """Returns the variables and the score of such a fork at its next report that has a checkpoint."""

        def go_on(loop: Loop, frame: FrameType) -> None:
            self._training = loop, frame

        try:
            return self._fork(attempt, Takeover(retuning, go_on)), self._score
        finally:
            self._training = None

    def _fork(self, attempt: Attempt, takeover: Takeover) -> Sighting:
        def call(function: Callable[[], object]) -> None:
            with listening(self):
                resumer().takeover = takeover
                function()

        return self._sighting(attempt, call)

    def is_score(self, metrics: Mapping[str, float]) -> bool:
        return False

    def on_report(self, metrics: Any, checkpoint: str | None, resume_state: ResumeState | None) -> None:
        if not self._training:
            self._difference = (resume_state or {}).get("difference")
            raise TrialStopped
        if checkpoint:
            self._score = as_metrics(metrics)[self._metric]
            self._stop(*self._training)

    def on_next_pass(self, resume_state: ResumeState) -> None:
        raise TrialStopped

    def get_checkpoint(self) -> Path:
        return self._folder

    def _stop(self, loop: Loop, frame: FrameType) -> None:
        self._seen = Sighting.of(variables_of(loop, frame, is_thorough=True))
        raise TrialStopped

    def _sighting(self, attempt: Attempt, call: Callable[[Callable[[], object]], None]) -> Sighting:
        self._seen = None
        self._difference = None
        with self._code.for_a_trial() as function, numeric_settings_kept(), suppress(TrialStopped):
            seed_everything(attempt.seed)
            try:
                call(lambda: function(reveal(attempt.config)))
            except Exception:
                if self._seen is None:  # or else it came as the function unwound
                    raise
        if self._seen is None:
            raise TaskError(self._difference or "The function ended before it came to its training loop.")
        return self._seen
