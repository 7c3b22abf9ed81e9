"""The commands of trials, as `tuner check` and `tuner best` show them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.core.files import command_folder, trial_folder
from tuner.core.seeds import derived_seed
from tuner.record.storage import LocalStore
from tuner.record.uris import joined, without_secrets
from tuner.record.wording import one_line, printable
from tuner.spec.command import Command
from tuner.spec.macros import ENVVAR, INPUTS_FOLDER, WANDB_FILE, Macros, macros_in, trial_variables

if TYPE_CHECKING:
    from tuner.record.run import Run
    from tuner.record.trials import TrialRecord
    from tuner.spec.configs import Candidate
    from tuner.spec.search_file import SearchFile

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


def sample_command(spec: SearchFile, candidate: Candidate, number: int) -> list[str] | None:
    """Returns the arguments that a config would run with as this trial, or None for a search without a command."""
    if not isinstance(spec.task, Command):
        return None
    location = without_secrets(spec.location)
    known = trial_variables(derived_seed(spec.settings.search.seed, number), repeat=0)
    macros = Macros(
        candidate.params,
        candidate.config,
        trial_dir=joined(location, command_folder(number, repeat=0)),
        inputs_dir=joined(location, f"{trial_folder(number)}/{INPUTS_FOLDER}"),
        variable=lambda name: _variable_or_macro(known, name),
    )
    return macros.expand(spec.task.words)


def _fresh_trial_dir(run: Run, trial: TrialRecord, words: Sequence[str]) -> str:
    """Returns a folder in place of the trial's own, whose files a second run must not overwrite."""
    if not isinstance(run.store, LocalStore):
        return f"trial-{trial.number}-again"
    folder = Path(run.store.address(trial_folder(trial.number)), "again")
    if "trial_dir" in macros_in(words):
        with suppress(OSError):  # the run may be read-only
            folder.mkdir(exist_ok=True)
    return str(folder)


def repeat_command(run: Run, trial: TrialRecord) -> list[str] | None:
    """Returns the arguments that repeat a trial, or None for a run without a command."""
    words = run.state.drivers[-1].command
    if not words:
        return None
    inputs = f"{trial_folder(trial.number)}/{INPUTS_FOLDER}"
    repeat = run.state.best_repeat(trial)
    known = trial_variables(trial.repeats[repeat].seed, repeat)
    macros = Macros(
        trial.params,
        run.state.config(trial),
        trial_dir=_fresh_trial_dir(run, trial, words),
        inputs_dir=run.store.address(inputs),
        variable=lambda name: _variable_or_macro(known, name),
    )
    arguments = macros.expand(words)
    if run.store.size(f"{inputs}/{WANDB_FILE}") is None:  # it is kept only if the script started W&B
        return arguments
    if Path(arguments[0]).name == "env":
        del arguments[0]
    return ["env", f"WANDB_SWEEP_PARAM_PATH={run.store.address(f'{inputs}/{WANDB_FILE}')}", *arguments]


def repeat_lines(run: Run, trial: TrialRecord) -> list[str]:
    """Returns the lines that say how to repeat a trial, if it is a command."""
    command = repeat_command(run, trial)
    if command is None:
        return []
    driver = run.state.drivers[-1]
    folder = os.path.normpath(os.path.join(driver.folder, driver.root_from_folder))
    return [f"Repeat it in {one_line(folder, 400)}:", f"  {shell_line(command)}"]
