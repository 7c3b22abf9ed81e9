"""Running a search and loading its winner. Each function imports what it needs, since Ray and torch take seconds."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.errors import InputError, Interrupted, SearchFailed
from tuner.views.terminal import streams

if TYPE_CHECKING:
    from tuner.record.run import Run
    from tuner.spec.search_file import SearchFile
    from tuner.views.results import RunResults

Location = str | os.PathLike[str]
SIGNAL_EXIT_CODE = 128  # a process that a signal has ended exits with this plus the signal's number


def load(file: Location | Mapping[str, Any], overrides: Iterable[str] | None, **flags: object) -> SearchFile:
    """Reads and checks a search, and prints its warnings. Each flag that is not None overrides the key of its name."""
    from tuner.spec.command_line.overrides import parse_overrides
    from tuner.spec.search_file import load_search

    pairs = list(parse_overrides(overrides or ()))
    for key, value in flags.items():
        if isinstance(value, os.PathLike):
            pairs.append((key, os.fspath(value)))
        elif value is not None:
            pairs.append((key, value))
    spec = load_search(file, pairs, warn=streams.warn)
    search = spec.settings.search
    if (search.sampler or search.pruner) and not spec.settings.environment.pip:  # which only the cluster installs
        from tuner.methods.optuna.classes import named_pruner, named_sampler

        named_sampler(spec)
        named_pruner(spec)
    return spec


def resolve_address(given: str | None) -> str | None:
    """Returns where the search runs: the address given, or else `RAY_ADDRESS`, or None for an embedded Ray."""
    address = given or os.environ.get("RAY_ADDRESS")
    if address in ("", "local"):
        return None
    return address


def is_job_address(address: str | None) -> bool:
    """Returns whether the address is a dashboard's, to which a search is submitted as a Ray Job."""
    return address is not None and address.startswith(("http://", "https://"))


def _failure(run: Run) -> SearchFailed:
    from tuner.core.states import Cause
    from tuner.planning.faults import by_cause

    assert run.state.ending
    lines = [f"The search failed: {run.state.ending.reason}."]
    if run.state.ending.traceback:
        lines += [run.state.ending.traceback.rstrip(), "Fix it, and run the same command to resume."]
    elif stopped := [trial for trial in run.state.all_trials() if trial.cause is Cause.BAD_SETUP]:
        lines += filter(None, [stopped[0].traceback, "Then run the same command again, and the search goes on."])
    elif groups := by_cause(run.state.trials.values()):
        trial = groups[0][0]
        lines += [f"{trial.label} {trial.state}:", (trial.traceback or trial.reason or "").rstrip()]
        lines.append("Fix it, and run the same command with --retry-failed (in Python, retry_failed=True).")
    else:
        lines.append("Fix that, and run the same command to resume.")
    return SearchFailed("\n".join(lines))


def run_here(spec: SearchFile, address: str | None, *, retry_failed: bool) -> Run:
    """Runs a search with this process as its driver, and shows its progress and its results."""
    from tuner.cluster.executor import RayBackend
    from tuner.engine import inline
    from tuner.engine.driver import Driver
    from tuner.runners.code.in_memory import provided
    from tuner.views.terminal.leaderboard import status_lines, winner_lines
    from tuner.views.terminal.overview import headline, target_lines
    from tuner.views.terminal.progress import ProgressDisplay

    backend = inline.InlineBackend(spec) if address == inline.ADDRESS else RayBackend(spec, address)
    progress = ProgressDisplay()
    progress.say("\n".join([headline(spec), *target_lines(spec)]))
    try:
        with provided(spec.task_object):
            run = Driver(spec, backend, progress, retry_failed=retry_failed).run()
    finally:
        progress.close()
    if run.phase == "failed":
        raise _failure(run)

    lines = ["", *status_lines(run, top=10), ""]
    if "://" not in run.short_location:
        lines.append(f"Report: {run.short_location}/report.html")
    progress.say("\n".join([*lines, *winner_lines(run)]))
    return run


def _run_as_job(spec: SearchFile, address: str, *, retry_failed: bool) -> None:
    from tuner.cluster.launch.job import submit

    if spec.task_object is not None:
        raise spec.error("a job cannot take a class or a function itself. Name its file, like train.py:train.", "task")
    exit_code = submit(spec, address, detach=False, retry_failed=retry_failed, say=streams.say)
    if exit_code > SIGNAL_EXIT_CODE:
        raise Interrupted(exit_code - SIGNAL_EXIT_CODE)
    if exit_code == InputError.exit_code:
        raise InputError("The job failed; see its log.")
    if exit_code:
        raise SearchFailed("The job failed; see its log.")


def run(
    file: Location | Mapping[str, Any],
    *overrides: str,
    address: str | None = None,
    storage: Location | None = None,
    name: str | None = None,
    retry_failed: bool = False,
) -> RunResults:
    """Runs a search, or resumes it, as `tune-run` does.

    Args:
        file: A search file, or a dict with the same keys. A dict's `task` may be a class or a function itself, and
            its paths are relative to the working directory.
        overrides: Changes to it, like `"search.trials=60"`.
        address: `HOST:PORT` or `auto` joins a cluster, `http://HOST:8265` submits a job, and `inline` trains in this
            process. By default, Ray is started on this machine.
        storage: The folder or URI that holds runs.
        name: The run's name.
        retry_failed: Whether trials that failed or diverged earlier train again.

    Returns:
        The run. It is what `open_run` gives: a path for `load_best`, with `best()`, `trials()`, `curves()` and more.

    Raises:
        InputError: If the input is bad. Nothing was started.
        SearchFailed: If the search could not finish. What it did so far is on record.
        KeyboardInterrupt: Once an interrupted search has saved.

    Example:
        >>> run = tuner.run({
        ...     "task": lambda config: (config["x"] - 2) ** 2,
        ...     "space": {"allocate|x": {"uniform": [0, 5]}},
        ...     "objective": {"metric": "error", "mode": "min"},
        ...     "search": {"trials": 20},
        ... })
        >>> run.best()["params"]
        {'x': 2.003}
    """
    from tuner.views.results import open_run

    spec = load(file, overrides, storage=storage, name=name)
    address = resolve_address(address)
    if address and is_job_address(address):
        _run_as_job(spec, address, retry_failed=retry_failed)
        return open_run(spec.location)
    try:
        return open_run(run_here(spec, address, retry_failed=retry_failed))
    except KeyboardInterrupt:
        streams.warn("The search was interrupted. The same call resumes it.")
        raise


def load_best(
    run: Location, *, trial: int | None = None, repeat: int | None = None, device: Any = None, task: Any = None
) -> Any:
    """Returns the winner's task, set up and in eval mode, with the weights that gave its score.

    This runs the run's copy of the code. For a function or a command, it returns a temporary folder with the
    checkpoint of the winner's best report, as `get_checkpoint` would, or else with what the command left in
    `${trial_dir}`.

    Args:
        run: The run's folder or URI.
        trial: The number of another trial whose weights are kept, such as one on the Pareto front.
        repeat: Which fold or seed to load. By default, it is the best.
        device: Where the model goes. By default, that is the GPU if there is one.
        task: The class to use in place of the run's code. A run that was given a class itself needs it again.

    Example:
        >>> task = tuner.load_best("runs/digits")
        >>> task.model(images).argmax(dim=1)
    """
    from tuner.record.run import Run
    from tuner.runners.code.in_memory import provided
    from tuner.runners.reports.checkpoints import unpack_temporarily

    opened = Run(run)
    if opened.has_own_loop:
        return unpack_temporarily(opened, opened.model(trial), repeat)
    from tuner.runners.task import loading

    with provided(task):
        return loading.load_best(opened, trial=trial, repeat=repeat, device=device)


def load_ensemble(run: Location, *, device: Any = None, task: Any = None) -> list[Any]:
    """Returns a task for each of the winner's snapshots or, if it has none, for each of its repeats.

    For a function or a command, it returns a temporary folder with the checkpoint of each repeat.

    Args:
        run: The run's folder or URI.
        device: Where the models go. By default, that is the GPU if there is one.
        task: The class to use in place of the run's code. A run that was given a class itself needs it again.

    Example:
        >>> members = tuner.load_ensemble("runs/digits")
        >>> sum(member.model(images) for member in members).argmax(dim=1)
    """
    from tuner.record.run import Run
    from tuner.runners.code.in_memory import provided
    from tuner.runners.reports.checkpoints import unpack_temporarily

    opened = Run(run)
    if opened.has_own_loop:
        winner = opened.model()
        return [unpack_temporarily(opened, winner, repeat) for repeat in range(len(winner.repeats))]
    from tuner.runners.task import loading

    with provided(task):
        return loading.load_ensemble(opened, device=device)


def trainable(file: Location | Mapping[str, Any]) -> Any:
    """Returns a `tune.Trainable` class that trains a `Task`, for a Ray Tune `Tuner` of your own.

    One `step()` trains to the next evaluation. Its result has the metrics and the counters, and is `done` at the
    length or on a plateau. The keys of `param_space` are `allocate|KEY` and `nested|LABEL`, as in a search file.

    Args:
        file: A search file, or a dict with the same keys. Its `task`, `base`, `objective`, `loop` and `plateau` are
            used. It needs no `space` or `search`.

    Raises:
        InputError: If the input is bad, or its task is a function or a command.

    Example:
        >>> results = tune.Tuner(
        ...     tuner.trainable("search.yaml"),
        ...     param_space={"allocate|lr": tune.loguniform(1e-4, 0.1)},
        ...     tune_config=tune.TuneConfig(scheduler=ASHAScheduler(), metric="accuracy", mode="max"),
        ... ).fit()
    """
    from tuner.cluster.trainable import trainable_class
    from tuner.runners.task.portable import PortableTask

    spec = load(file, ["search.trials=1"])  # Tune has the limits, but a valid search file needs one
    return trainable_class(PortableTask.of(spec))


def export_best(run: Run, folder: Path, trial: int | None = None) -> list[Path]:
    """Writes the model and config of a trial, by default the winner, into a folder, and returns what it wrote."""
    from tuner.runners.export import model as export

    return export.export_best(run, folder, trial)
