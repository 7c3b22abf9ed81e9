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
from tuner.runners.resume.forks import Look, Retuning, Sighting, Takeover
from tuner.runners.resume.framework import FrameworkTraining
from tuner.runners.resume.loops import Loop, LoopTracer, loops_of
from tuner.runners.resume.probe import Trained
from tuner.runners.resume.state import ResumeState, read_resume_state
from tuner.runners.resume.training_loop import variables_of
from tuner.secrets.placeholders import reveal
from tuner.training.late_imports import imports_without_draws

NO_LOOP = (
    "its checkpoints do not come from a loop around tuner.report that follows tuner.get_checkpoint(), so a fork could "
    "not be given its own values. Write such a loop"
)


class SetupCalls:
    """Makes those calls for one attempt, and hears their calls of `get_checkpoint` and `report`.

    Args:
        code: The user's.
        folder: The unpacked checkpoint, which names the loop, or the callback's training.
        metric: The objective's name.

    Attributes:
        has_loop: Whether it does. If not, there is no place at which to stop a call.
    """

    def __init__(self, code: FreshCode, folder: Path, metric: str) -> None:
        self._metric = metric
        self._code = code
        self._folder = folder
        state = read_resume_state(folder)
        self._loop = state.get("loop")
        self._training_number = state.get("training")
        self.has_loop = bool(self._loop or self._training_number)
        self._is_fresh = False  # the call gets no checkpoint, and its reports are passed over
        self._seen: Sighting | None = None
        self._difference: str | None = None
        self._training: Look | None = None  # at the training that `train` has let go on
        self._score = 0.0

    def set_up(self, attempt: Attempt) -> Sighting:
        """Returns the variables of a fresh start."""
        return self._sighting(attempt, self._call_to_loop if self._loop else self._call_to_training)

    def load(self, attempt: Attempt, retuning: Retuning) -> Sighting:
        """Returns the variables of a fork that has loaded the checkpoint, and has been given its own values."""
        return self._fork(attempt, Takeover(retuning, self._stop))

    def train(self, attempt: Attempt, retuning: Retuning) -> Trained:
        """Returns the variables and the score of such a fork at its next report that has a checkpoint."""

        def go_on(look: Look) -> None:
            self._training = look

        try:
            return self._fork(attempt, Takeover(retuning, go_on)), self._score
        finally:
            self._training = None

    def _call_to_loop(self, function: Callable[[], object]) -> None:
        """Nobody listens to this call, as outside a search."""

        def watched(frame: FrameType) -> list[Loop]:
            if not self._loop or frame.f_code.co_qualname != self._loop[1]:
                return []
            return [loop for loop in loops_of(frame.f_code) if loop.name == self._loop]

        tracer = LoopTracer(watched, lambda *place: self._stop(lambda: variables_of(*place, is_thorough=True)))
        try:
            function()
        finally:
            tracer.stop()

    def _call_to_training(self, function: Callable[[], object]) -> None:
        def watch(number: int, training: FrameworkTraining) -> None:
            if number == self._training_number:
                self._stop(training.look)

        self._is_fresh = True
        try:
            with listening(self):
                resumer().watcher = watch
                function()
        finally:
            self._is_fresh = False

    def _fork(self, attempt: Attempt, takeover: Takeover) -> Sighting:
        def call(function: Callable[[], object]) -> None:
            with listening(self):
                resumer().takeover = takeover
                function()

        return self._sighting(attempt, call)

    def is_score(self, metrics: Mapping[str, float]) -> bool:
        return self._metric in metrics and not self._is_fresh

    def on_report(self, metrics: Any, checkpoint: str | None, resume_state: ResumeState | None) -> None:
        if self._is_fresh:
            return
        if not self._training:
            self._difference = (resume_state or {}).get("difference")
            raise TrialStopped
        if checkpoint:
            self._score = as_metrics(metrics)[self._metric]
            self._stop(self._training)

    def on_next_pass(self, resume_state: ResumeState) -> None:
        raise TrialStopped

    def get_checkpoint(self) -> Path | None:
        return None if self._is_fresh else self._folder

    def _stop(self, look: Look) -> None:
        self._seen = Sighting.of(look())
        raise TrialStopped

    def _sighting(self, attempt: Attempt, call: Callable[[Callable[[], object]], None]) -> Sighting:
        self._seen = None
        self._difference = None
        with self._code.for_a_trial() as function, numeric_settings_kept(), suppress(TrialStopped):
            seed_everything(attempt.seed)
            try:
                with imports_without_draws(attempt.seed):
                    call(lambda: function(reveal(attempt.config)))
            except Exception:
                if self._seen is None:  # or else it came as the function unwound
                    raise
        if self._seen is None:
            raise TaskError(self._difference or "The function ended before it came to its training loop.")
        return self._seen
