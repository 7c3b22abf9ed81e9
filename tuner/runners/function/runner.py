"""The runner of a plain function. It needs no torch."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tuner.core.decisions import COMPLETED, Outcome
from tuner.core.states import AttemptKind, TrialState
from tuner.errors import ReportError, suggest
from tuner.planning.attempts import Attempt
from tuner.record.events import KeysProbed
from tuner.runners.base import WorkerContext
from tuner.runners.calls import SEVERAL_MODELS, TrialStopped, listening, resumer, unscored_model
from tuner.runners.code.fresh_modules import FreshCode
from tuner.runners.function.forks import NO_LOOP, SetupCalls
from tuner.runners.function.own_tracking import own_tracking_kept
from tuner.runners.processes.state import numeric_settings_kept, process_state_kept, seed_everything
from tuner.runners.reporter import INTERRUPTED, Reporter
from tuner.runners.reports.attempt import ReportedAttempt
from tuner.runners.reports.metrics import as_metrics, as_number
from tuner.runners.resume.forks import Retuning, Takeover
from tuner.runners.resume.probe import Probe
from tuner.runners.resume.resuming import Resumer
from tuner.runners.resume.state import NOT_EXACT, ResumeState
from tuner.runners.working_folder.folder import WorkingFolder
from tuner.secrets.placeholders import reveal
from tuner.training.late_imports import imports_without_draws

Function = Callable[[dict[str, Any]], Any]


class _Call:
    """One call of the function. An error in `report` ends the trial, even if the function catches everything."""

    def __init__(self, reported: ReportedAttempt, context: WorkerContext) -> None:
        self._reported = reported
        self._metric = context.settings.objective.metric
        self._may_be_forked = context.settings.search.method == "pbt"
        self._was_signal_intercepted = context.was_signal_intercepted
        self._working_folder = Path.cwd()
        self._lock = threading.Lock()
        self._resumer = Resumer()
        self._outcome: Outcome | None = None
        self._error: Exception | None = None
        self._evaluated_names: dict[str, None] = {}

    def is_score(self, metrics: Mapping[str, float]) -> bool:
        self._evaluated_names |= dict.fromkeys(metrics)
        return self._metric in metrics

    def on_report(self, metrics: Any, checkpoint: str | None, resume_state: ResumeState | None) -> None:
        if self._may_be_forked and resume_state and resume_state.get("is_last"):
            resume_state = NOT_EXACT  # a fork from the end of a callback's training would have nothing to train

        def report() -> Outcome | None:
            if checkpoint and Path(checkpoint).resolve() == self._working_folder:
                raise ReportError("The checkpoint is the whole working folder. Save it in a folder of its own.")
            return self._reported.report(as_metrics(metrics), checkpoint, resume_state=resume_state)

        self.pass_on(report)

    def on_next_pass(self, resume_state: ResumeState) -> None:
        self.pass_on(lambda: self._reported.on_next_pass(resume_state))

    def pass_on(self, tell: Callable[[], Outcome | None]) -> None:
        """Makes a call that reaches the planner, and raises TrialStopped if that gives an outcome or an error."""
        with self._lock:
            if not self._has_ended:
                try:
                    self._outcome = tell()
                except Exception as error:
                    self._error = error
            if self._has_ended:
                raise TrialStopped

    def get_checkpoint(self) -> Path | None:
        with self._lock:
            try:
                return self._reported.resume()
            except Exception as error:
                self._error = error
        raise TrialStopped

    def run(self, function: Function, config: dict[str, Any], takeover: Takeover | None) -> Outcome:
        returned = None
        try:
            with listening(self):
                self._resumer = resumer()
                self._resumer.takeover = takeover
                returned = function(config)
        except (Exception, SystemExit) as raised:
            # Once the trial has been told to end, an error while the function unwinds does not change how it ended.
            is_clean_exit = type(raised) is SystemExit and not raised.code  # unlike Lightning's on SIGTERM
            if not self._has_ended and not is_clean_exit:
                raise
            if self._error:
                self._error.with_traceback(raised.__traceback__)
        if self._error:
            raise self._error
        if self._outcome:
            if self._outcome.state is TrialState.COMPLETED:
                self._check_one_model("Remove loop.length, and return the mean of their scores.")
            return self._outcome
        if self._was_signal_intercepted():
            return INTERRUPTED
        metrics = self._last_report(returned)
        if metrics is None:
            self._check_one_model("Return the mean of their scores from the function.")
        elif not self._reported.has_scores:
            with unscored_model(self._resumer) as folder:
                if folder:  # the returned score is the one evaluation of the model that a callback has trained
                    outcome = self._reported.report(metrics, str(folder), resume_state=NOT_EXACT)
                    return outcome or self._reported.finish()
        return self._reported.finish(metrics)

    def _check_one_model(self, fix: str) -> None:
        if self._resumer.lineage.has_several_models:
            raise ReportError(f"{SEVERAL_MODELS} {fix}")

    @property
    def _has_ended(self) -> bool:
        return self._outcome is not None or self._error is not None

    def _last_report(self, returned: Any) -> dict[str, float] | None:
        """Returns the metrics in the function's result. One that has reported may return anything, such as a model."""
        if (number := as_number(returned)) is not None:
            return {self._metric: number}
        if isinstance(returned, Mapping) and (self._metric in returned or not self._reported.has_scores):
            return as_metrics(returned)
        if self._reported.has_scores:
            return None
        if names := self._evaluated_names:
            raise ReportError(
                f"The training never gave the metric {self._metric!r}. It gave {', '.join(names)}. "
                f"{suggest(self._metric, names)}"
            )
        fix = f"Call tuner.report({{{self._metric!r}: ...}}), or return a number."
        if returned is None:
            raise ReportError(f"The function ended without reporting the metric {self._metric!r}. {fix}")
        if inspect.iscoroutine(returned):
            returned.close()
        raise ReportError(
            f"The function reported nothing, and returned the {type(returned).__name__} {returned!r:.80}, "
            f"which is not a number. {fix}"
        )


class FunctionRunner:
    """Calls a function with each trial's config and hears its calls of `tuner.report`, or calls an Optuna objective.

    Args:
        context: The worker.
    """

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._folder = WorkingFolder(context)
        self._code = FreshCode(context.code, self._folder.importing)

    def run(self, attempt: Attempt, reporter: Reporter) -> Outcome:
        with own_tracking_kept(self._context, attempt):
            return self._folder.run(attempt, reporter, lambda: self._call(attempt, reporter))

    def _call(self, attempt: Attempt, reporter: Reporter) -> Outcome:
        with ReportedAttempt(self._context, attempt, reporter) as reported:
            takeover = None
            if attempt.forked_from and (folder := reported.resume()):
                calls = SetupCalls(self._code, folder, self._context.settings.objective.metric)
                if attempt.kind is AttemptKind.PROBE:
                    if not calls.has_loop:
                        return Outcome(TrialState.FAILED, NO_LOOP)
                    reporter.record(KeysProbed, **Probe(attempt, calls).findings())
                    return COMPLETED
                if calls.has_loop:
                    old = calls.set_up(attempt.with_values(attempt.forked_from))
                    takeover = Takeover(Retuning(attempt, old, calls.set_up(attempt)))
            with self._code.for_a_trial() as found:
                function = found
                call = _Call(reported, self._context)
                if self._context.settings.optuna:
                    from tuner.runners.function.optuna_objective import Line, as_function

                    function = as_function(found, Line(self._context, attempt, reporter, reported, call.pass_on))
                seed_everything(attempt.seed)
                with numeric_settings_kept(), imports_without_draws(attempt.seed):
                    return call.run(function, reveal(attempt.config), takeover)

    def isolated(self, attempt: Attempt) -> AbstractContextManager[None]:
        return process_state_kept()
