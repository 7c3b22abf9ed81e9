"""The runner of a command. It needs no torch."""

from __future__ import annotations

import os
import stat
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from tuner.core.capabilities import OWN_LOOP
from tuner.core.decisions import Outcome
from tuner.runners.base import WorkerContext
from tuner.runners.code import TaskCode
from tuner.runners.command.execution import Launch
from tuner.runners.command.files import TrialFolders, trial_folders
from tuner.runners.command.follower import run_command
from tuner.runners.command.wandb_agent import wandb_agent
from tuner.search.attempts import Attempt
from tuner.search.reporter import Reporter
from tuner.spec.command import script_of
from tuner.spec.macros import Macros, trial_variables


def _working_folder(code: TaskCode) -> Path:
    """Returns the user's own folder where this machine has it, and otherwise the run's copy of it."""
    script = script_of(code.command)
    if code.home and code.home.is_dir() and (script is None or (code.home / script).exists()):
        return code.home
    for file in filter(Path.is_file, code.root.rglob("*")):  # an archive does not keep the permission to execute
        with file.open("rb") as stream:
            if stream.read(4).startswith((b"#!", b"\x7fELF")):
                file.chmod(file.stat().st_mode | stat.S_IXUSR)
    return code.root


class CommandRunner:
    """Runs a command with each trial's values, and reads its scores.

    Args:
        context: The worker.
    """

    capabilities = OWN_LOOP

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._folder = _working_folder(context.code)

    def run(self, attempt: Attempt, reporter: Reporter) -> Outcome:
        with trial_folders(self._context.store, attempt) as folders:
            folders.write_inputs(attempt)
            environment = self._environment(attempt, folders)
            macros = Macros(attempt.params, attempt.config, str(folders.own), str(folders.inputs), environment.get)
            arguments = macros.expand(self._context.code.command)
            with wandb_agent(self._context, attempt, folders.inputs, folders.own, environment) as variables:
                launch = Launch(arguments, self._folder, environment | variables, outputs=(folders.own,))
                return run_command(self._context, attempt, reporter, launch)

    def isolated(self, attempt: Attempt) -> AbstractContextManager[None]:
        return nullcontext()

    def free_memory(self) -> None:
        """A command's memory goes with its processes."""

    def _environment(self, attempt: Attempt, folders: TrialFolders) -> dict[str, str]:
        settings = self._context.settings
        environment = os.environ | trial_variables(attempt.seed, attempt.repeat)
        environment["PWD"] = str(self._folder)
        if "OMP_NUM_THREADS" not in settings.environment.variables:
            environment["OMP_NUM_THREADS"] = str(max(1, int(settings.resources.cpu)))
        if not self._context.gpus:  # Ray narrows this only for a worker that was granted some
            environment["CUDA_VISIBLE_DEVICES"] = ""
        paths = [*map(str, self._context.code.package_folders), environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return environment
