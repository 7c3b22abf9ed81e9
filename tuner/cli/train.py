"""`tuner train`: the base config, or a trial of a run, in this process."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.api import load
from tuner.cli.check import samples
from tuner.core.decisions import Outcome
from tuner.core.seeds import derived_seed
from tuner.engine.rerun import Rerun, RerunRecorder, Stages, default_folder, with_overrides
from tuner.errors import InputError, SearchFailed, TaskError
from tuner.planning.attempts import Attempt
from tuner.record.events import Evaluated, EvaluatedBefore, Event, FinalEvaluated, Logged, Measured, ModelBuilt
from tuner.record.run import Run
from tuner.record.text import duration_text, params_text, score_text
from tuner.record.trials import TrialRecord
from tuner.record.values import copied, dotted
from tuner.runners.base import WorkerContext
from tuner.runners.code.recorded import code_and_settings, earlier_stages, recorded_attempt
from tuner.runners.code.task_code import TaskCode
from tuner.runners.failures import users_traceback
from tuner.runners.working_folder.folder import WorkingFolder
from tuner.secrets.redaction import redacted_streams
from tuner.spec.commands.command import Command
from tuner.spec.settings.blocks import Loop, Settings
from tuner.spec.settings.validation import validated
from tuner.storage.store import LocalStore
from tuner.storage.uris import is_uri
from tuner.views.model.commands import planned_driver
from tuner.views.terminal.streams import say

_LABELS = {Logged: "train", EvaluatedBefore: "before", Evaluated: "evaluation", FinalEvaluated: "final"}


@dataclass(frozen=True)
class Options:
    """The command's options. The last four are aids for debugging a Task."""

    trial: int | None = None
    repeat: int = 0
    output: Path | None = None
    overfit: bool = False
    anomalies: bool = False
    unused: bool = False
    profile: Path | None = None

    @property
    def has_aids(self) -> bool:
        return self.overfit or self.anomalies or self.unused or self.profile is not None


@dataclass(frozen=True)
class _Job:
    """What to train, and with which code."""

    code: TaskCode
    settings: Settings
    attempt: Attempt
    earlier: tuple[Attempt, ...] = ()  # the stages of its schedule that come before the attempt's own


@dataclass(frozen=True)
class _Result:
    outcome: Outcome
    score: float | None


def _check_repeat(repeat: int, count: int) -> None:
    if repeat >= count:
        raise InputError(f"--repeat: there is no repeat {repeat}. Choose from 0 to {count - 1}.")


def _recorded_job(run: Run, trial: TrialRecord, repeat: int) -> _Job:
    """Returns the trial as it was trained, with the run's copy of the code."""
    _check_repeat(repeat, len(trial.repeats))
    code, settings = code_and_settings(run, trial)
    return _Job(code, settings, replace(recorded_attempt(run, trial, repeat), snapshots=()), earlier_stages(run, trial))


def _job_of_file(file: str, overrides: list[str], options: Options) -> _Job:
    """Returns the base config or, with `--trial`, a recorded trial. The code is as it is now."""
    spec = load(file, overrides)
    folders = tuple(package.parent for package in spec.packages)
    is_function = not spec.capabilities.leaves_model
    code = TaskCode(str(spec.task), spec.task.root, spec.folder, folders, is_function=is_function)
    if isinstance(spec.task, Command):
        code = replace(code, command=tuple(spec.task.words), home=spec.task.root, driver=planned_driver(spec))
    os.environ.update({name: value for name, value in spec.settings.environment.variables.items() if value is not None})
    if options.trial is not None:
        run = Run(spec.location)
        trial = run.trial(options.trial)
        job = _recorded_job(run, trial, options.repeat)
        attempts = (*job.earlier, job.attempt)
        *earlier, own = (replace(stage, config=run.state.config(run.state.trial(stage.number))) for stage in attempts)
        return _Job(code, job.settings, own, tuple(earlier))

    base = spec.configs.assign([])
    if not base.config and (drawn := spec.runs or samples(spec, 1)) and drawn[0].params:
        base = drawn[0]
        say(f"There is no base, so this trains {params_text(base.params)}")
    loop, faults = validated(Loop, base.written_loop)
    if loop is None:
        path, message = faults[0]
        raise spec.error(f"{message} Only the search sets it, so give it here: loop.{dotted(path)}=...", "loop")
    _check_repeat(options.repeat, spec.settings.repeats.count)
    seed = loop.seed
    if seed is None:
        seed = derived_seed(spec.settings.search.seed, 0)
    attempt = Attempt(0, copied(base.config), loop, seed + options.repeat, params=base.params, repeat=options.repeat)
    return _Job(code, spec.settings, attempt)


def _show(event: Event) -> None:
    if isinstance(event, ModelBuilt):
        say(f"{event.parameters:,} trainable parameters, on {event.device}")
    if not isinstance(event, Measured):
        return
    at = event.at
    moment = f"epoch {at.epochs:.4g}, step {at.steps}, {duration_text(at.seconds)}"
    if isinstance(event, FinalEvaluated):
        moment = "best weights"
    numbers = {name: value for name, value in (event.metrics or {}).items() if (name, value) != ("skipped_updates", 0)}
    say(f"{_LABELS[type(event)]:<10}  {moment}: {params_text(numbers)}")


def _train_own_loop(job: _Job, folder: Path, options: Options, show: Callable[[Event], None]) -> _Result:
    from tuner.runners.debugging import call_here

    if options.has_aids:
        raise InputError("--overfit, --detect-anomalies, --unused and --profile work only on a Task. Remove it.")
    context = WorkerContext(job.settings, LocalStore(str(folder)), job.code)
    return _Result(*call_here(context, job.attempt, show))


def _train_task(job: _Job, folder: Path, options: Options, show: Callable[[Event], None]) -> _Result:
    from tuner.runners.task.debugging import Aids, train_here

    worker = WorkerContext(job.settings, LocalStore(str(folder)), job.code)
    working = WorkingFolder(worker)
    try:
        with working.importing():
            task_class = job.code.load()
    except Exception as error:
        raise InputError(f"task: {job.code.task} cannot be imported. Fix it:\n{users_traceback(error)}") from error
    aids = Aids(overfit=options.overfit, anomalies=options.anomalies, unused=options.unused, profile=options.profile)
    result = train_here(worker, working, task_class, job.attempt, aids, show)
    if options.unused and not job.attempt.pauses_at:
        say(f"Parameters that got no gradient: {', '.join(result.unused) or 'none'}")
    if options.profile and not job.attempt.pauses_at:
        say(f"Trace: {options.profile} (open it in Perfetto or chrome://tracing)")
    return _Result(result.outcome, result.score)


def _train_into(folder: Path, job: _Job, options: Options, recorder: RerunRecorder | None = None) -> _Result:
    train_it = _train_own_loop if job.code.is_function else _train_task
    stages = Stages(LocalStore(str(folder.absolute())))
    results: list[_Result] = []

    def hear(event: Event) -> None:
        _show(event)
        stages.hear(event)
        if recorder:
            recorder.record(event)

    def run(attempt: Attempt) -> Outcome:
        if job.earlier:
            say(f"Stage {len(results) + 1} of {len(job.earlier) + 1}: {params_text(attempt.params)}")
        if recorder:
            recorder.start(attempt)
        results.append(train_it(replace(job, attempt=attempt), folder.absolute(), options, hear))
        return results[-1].outcome

    try:
        with redacted_streams():
            stages.train([*job.earlier, job.attempt], run)
            return results[-1]
    except TaskError as error:
        raise SearchFailed(users_traceback(error).replace("tuner.errors.TaskError: ", "").rstrip()) from error


def _conclude(job: _Job, result: _Result) -> None:
    outcome = result.outcome
    if outcome.state.has_crashed:
        hint = "" if job.code.is_function else " --detect-anomalies shows where."
        raise SearchFailed(f"Training {outcome.state}: {outcome.reason}.{hint}")
    say(f"{outcome.state.capitalize()}: {job.settings.objective.metric} {score_text(result.score)}")


def _train_for_debugging(job: _Job, options: Options) -> None:
    """Keeps what the training writes only if there is an `--output`, or if it made figures or other files."""
    folder = options.output or Path(tempfile.mkdtemp(prefix="tuner-train-"))
    try:
        result = _train_into(folder, job, options)
    finally:
        is_kept = options.output is not None or any([*folder.glob("trials/*/files/*"), *folder.glob("trials/*/work")])
        if not is_kept:
            shutil.rmtree(folder, ignore_errors=True)
    if is_kept:
        say(f"Weights and files: {max(folder.absolute().glob('trials/*'), default=folder)}")
    _conclude(job, result)


def _retrain(run: Run, trial: TrialRecord, overrides: list[str], options: Options) -> None:
    """Trains a trial again, with any overrides, and keeps the result as a new run."""
    job = _recorded_job(run, trial, options.repeat)
    rerun = Rerun(job.attempt, job.settings)
    if overrides:
        rerun = with_overrides(run, trial, job.attempt, job.settings, overrides)
        changed = (
            with_overrides(run, run.trial(stage.number), stage, job.settings, overrides) for stage in job.earlier
        )
        job = replace(job, earlier=tuple(stage.attempt for stage in changed))
    job = replace(job, settings=rerun.settings, attempt=rerun.attempt)
    folder = options.output or default_folder(run)
    say(f"Training {trial.label} with {'its schedule' if job.earlier else params_text(rerun.attempt.params)}")
    with contextlib.closing(RerunRecorder(folder, run, trial, rerun)) as recorder:
        result = _train_into(folder, job, options, recorder)
        recorder.finish(result.outcome)
    _conclude(job, result)
    location = Run(folder).short_location
    say(f"Export it:  tuner best {shlex.quote(location)} --export best")
    say(f"Restore it: tuner.load_best({json.dumps(location, ensure_ascii=False)})")


def train(source: str, overrides: list[str], options: Options) -> None:
    """Trains once, in this process.

    Args:
        source: A search file, whose base config is trained, or a run, whose winner is.
        overrides: Each as KEY=VALUE.
        options: The command's options.
    """
    if not is_uri(source) and not os.path.isdir(source):
        _train_for_debugging(_job_of_file(source, overrides, options), options)
        return
    run = Run(source)
    trial = run.model() if options.trial is None else run.trial(options.trial)
    if options.has_aids and not overrides:
        _train_for_debugging(_recorded_job(run, trial, options.repeat), options)
    else:
        _retrain(run, trial, overrides, options)
