"""The commands that views show: those that run or repeat a trial, and those that get its model."""

from __future__ import annotations

import json
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tuner.core.files import IN_MEMORY, command_folder, trial_folder
from tuner.core.seeds import derived_seed
from tuner.record.code.origin import search_folder
from tuner.record.text import one_line, printable
from tuner.secrets.placeholders import names_in
from tuner.spec.commands.command import Command
from tuner.spec.commands.macros import (
    ENVVAR,
    INPUTS_FOLDER,
    SPELLING_FILE,
    WANDB_FILE,
    Macros,
    macros_in,
    trial_variables,
)
from tuner.spec.commands.passing import Passing, passed_params
from tuner.storage.mirror import FolderMirror
from tuner.storage.store import LocalStore
from tuner.storage.uris import joined, without_secrets

if TYPE_CHECKING:
    from tuner.record.events import DriverStarted
    from tuner.record.run import Run
    from tuner.record.trials import TrialRecord
    from tuner.spec.search_file import SearchFile
    from tuner.spec.space.configs import Candidate

_VARIABLE = re.compile(rf"\$\{{{ENVVAR}(\w+)\}}")


def _variable_or_macro(known: dict[str, str], name: str) -> str:
    """The user's own variables stay macros, since their values may be secret."""
    return known.get(name, f"${{{ENVVAR}{name}}}")


def shell_line(arguments: Sequence[str]) -> str:
    """Returns arguments as a line for a shell, in which `${envvar:NAME}` has become `"$NAME"`."""
    words = []
    for argument in arguments:
        pieces = _VARIABLE.split(argument)
        pieces[::2] = [text and shlex.quote(text) for text in pieces[::2]]
        pieces[1::2] = [f'"${name}"' for name in pieces[1::2]]
        words.append("".join(pieces) or "''")
    return printable(" ".join(words)).replace("\n", "\\n")


def planned_driver(spec: SearchFile) -> DriverStarted:
    """Returns what a run of this search file would record of its command and its space."""
    # Here, since showing a run needs none of what it imports.
    from tuner.planning.resume_compatibility import driver_event

    assert isinstance(spec.task, Command)
    return replace(driver_event(spec), arguments=spec.task.passing.as_json())


def sample_command(spec: SearchFile, candidate: Candidate, number: int) -> list[str] | None:
    """Returns the arguments that a config would run with as this trial, or None for a search without a command."""
    if not isinstance(spec.task, Command):
        return None
    location = without_secrets(spec.location)
    known = trial_variables(number, derived_seed(spec.settings.search.seed, number), repeat=0)
    macros = Macros(
        passed_params(planned_driver(spec), candidate.params, candidate.config),
        candidate.config,
        trial_dir=joined(location, command_folder(number, repeat=0)),
        inputs_dir=joined(location, f"{trial_folder(number)}/{INPUTS_FOLDER}"),
        variable=lambda name: _variable_or_macro(known, name),
        parser=spec.task.passing.parser,
    )
    return macros.expand(spec.task.words)


def _local_folder(run: Run, trial: TrialRecord) -> Path:
    """Returns the trial's folder or, for a run on an object store, a local one with the trial's inputs."""
    if isinstance(run.store, LocalStore):
        return run.store.root / trial_folder(trial.number)
    folder = Path(tempfile.gettempdir(), f"tuner-{run.id}-{trial.number}")
    folder.mkdir(mode=0o700, exist_ok=True)
    FolderMirror(run.store, f"{trial_folder(trial.number)}/{INPUTS_FOLDER}", folder / INPUTS_FOLDER).download()
    return folder


def _fresh_trial_dir(folder: Path, words: Sequence[str]) -> str:
    """Returns an empty folder in place of the trial's own, whose files a second run must neither find nor overwrite."""
    names = chain(["again"], (f"again-{number}" for number in count(2)))
    fresh = next(folder / name for name in names if not any((folder / name).glob("*")))
    if "trial_dir" in macros_in(words):
        with suppress(OSError):  # the run may be read-only
            fresh.mkdir(exist_ok=True)
    return str(fresh)


def _project_folder(run: Run, driver: DriverStarted) -> str:
    folder = search_folder(run.store, driver) or driver.folder
    return os.path.normpath(os.path.join(folder, driver.root_from_folder))


def repeat_command(run: Run, trial: TrialRecord) -> list[str] | None:
    """Returns the arguments that repeat a trial from any folder, or None for a run without a command."""
    driver = run.state.last_trainer(trial)
    if not driver.command:
        return None
    folder = _local_folder(run, trial)
    repeat = run.state.best_repeat(trial)
    config = run.state.config(trial, driver)
    if names_in([config, driver.command]):  # no line can hold its secrets, and this reads them from where they came
        return ["tuner", "train", str(run.store), "--trial", str(trial.number), "--repeat", str(repeat)]
    variables = trial_variables(trial.number, trial.repeats[repeat].seed, repeat)
    macros = Macros(
        passed_params(driver, trial.params, config),
        config,
        trial_dir=_fresh_trial_dir(folder, driver.command),
        inputs_dir=str(folder / INPUTS_FOLDER),
        variable=lambda name: _variable_or_macro(variables, name),
        parser=Passing.of(driver).parser,
    )
    spelling = folder / INPUTS_FOLDER / SPELLING_FILE
    arguments = macros.expand(driver.command, json.loads(spelling.read_bytes()) if spelling.exists() else None)
    if Path(arguments[0]).name == "env" and not "".join(arguments[1:2]).startswith("-"):
        del arguments[0]

    declared = driver.settings["environment"]["variables"]
    if "PYTHONHASHSEED" not in declared:
        variables["PYTHONHASHSEED"] = "0"
    if (wandb_file := folder / INPUTS_FOLDER / WANDB_FILE).exists():  # it is kept only if the script started W&B
        from tuner.runners.command.inputs.wandb_agent import repeat_variables  # it imports the search

        variables |= repeat_variables(trial.number, declared)
        variables["WANDB_SWEEP_PARAM_PATH"] = str(wandb_file)
    assignments = [f"{name}={value}" for name, value in variables.items()]
    return ["env", "-C", _project_folder(run, driver), *assignments, *arguments]


def repeat_lines(run: Run, trial: TrialRecord) -> list[str]:
    """Returns the lines that say how to repeat a trial, if it is a command."""
    command = repeat_command(run, trial)
    if command is None:
        return []
    heading = "Repeat it with your files as they are now"
    if command[0] == "tuner":
        heading = "Repeat it with the run's copy of the code"
    if names := run.state.last_trainer(trial).settings["environment"]["variables"]:
        heading += f", and with {one_line(', '.join(names))} set"
    return [f"{heading}:", f"  {shell_line(command)}"]


class ModelCommands(NamedTuple):
    """How to get the winner's model: from a shell, and from Python."""

    export: str
    load: str


def model_commands(run: Run, winner: TrialRecord) -> ModelCommands | None:
    """Returns None if the winner left no model."""
    if run.state.best_weights(winner) is None and not run.saved_by_command(run.state.model_of(winner)):
        return None
    arguments = json.dumps(run.short_location, ensure_ascii=False)
    source, _, name = run.state.drivers[-1].task.rpartition(":")
    if source == IN_MEMORY and not run.has_own_loop:
        arguments += f", task={one_line(name)}"
    return ModelCommands(f"tuner best {shlex.quote(run.short_location)} --export best", f"tuner.load_best({arguments})")
