"""The runner of a command. It needs no torch."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tuner.core.decisions import Outcome
from tuner.core.states import Cause, TrialState
from tuner.planning.attempts import Attempt
from tuner.runners.base import WorkerContext
from tuner.runners.command.execution import Launch
from tuner.runners.command.inputs.folders import TrialFolders, trial_folders, with_secrets
from tuner.runners.command.inputs.parsed_values import ParsedValues
from tuner.runners.command.inputs.wandb_agent import wandb_agent
from tuner.runners.command.log_files.old_logs import OldLogs
from tuner.runners.command.models.packing import Folders
from tuner.runners.command.supervisor import run_command
from tuner.runners.reporter import Reporter
from tuner.runners.working_folder.folder import WorkingFolder
from tuner.secrets.placeholders import reveal
from tuner.secrets.saved_files import filled_meanwhile
from tuner.spec.commands.macros import ARGUMENT_FORMS, WANDB_FILE, Macros, macros_in, trial_variables
from tuner.spec.commands.passing import Passing, passed_params
from tuner.spec.commands.scripts import script_of


def _own_paths(environment: dict[str, str], name: str, working: WorkingFolder) -> list[str]:
    paths = filter(None, environment.get(name, "").split(os.pathsep))
    return [working.own_version(path) or path for path in paths]


def _editable_folders() -> list[str]:
    """Returns the folders from which Python imports what `pip install -e` has installed."""
    folders = []
    for site in filter(os.path.isdir, sys.path):
        for record in Path(site).glob("*.dist-info/direct_url.json"):
            origin = json.loads(record.read_bytes())
            if origin.get("dir_info", {}).get("editable"):
                folder = Path(unquote(urlsplit(origin["url"]).path))
                has_src_layout = (folder / "src").is_dir() and not (folder / "src/__init__.py").exists()
                folders.append(str(folder / "src" if has_src_layout else folder))
    return folders


class CommandRunner:
    """Runs a command with each trial's values, in a working folder of the trial's own, and reads its scores.

    Args:
        context: The worker.
    """

    def __init__(self, context: WorkerContext) -> None:
        assert context.code.driver
        self._context = context
        self._driver = context.code.driver
        self._passing = Passing.of(self._driver)
        self._editable_folders = _editable_folders()
        self._working = WorkingFolder(context)
        self._old_logs = OldLogs()

    def run(self, attempt: Attempt, reporter: Reporter) -> Outcome:
        attempt = replace(attempt, params=passed_params(self._driver, attempt.params, attempt.config))
        with (
            trial_folders(self._context.store, attempt) as folders,
            filled_meanwhile(folders.own),
            self._working.lent_to(attempt, reporter),
            self._working.protecting_linked_files(),
        ):
            folders.write_inputs(attempt)
            with with_secrets(attempt, folders, self._working.scratch) as (given, given_folders):
                outcome = self._launch(given, reporter, given_folders)
        return self._working.checked(attempt, outcome)

    def isolated(self, attempt: Attempt) -> AbstractContextManager[None]:
        return nullcontext()

    def _launch(self, attempt: Attempt, reporter: Reporter, folders: TrialFolders) -> Outcome:
        working = self._working
        environment = self._environment(attempt)
        own, inputs = str(folders.own), str(folders.inputs)
        macros = Macros(attempt.params, attempt.config, own, inputs, environment.get, self._passing.parser)
        arguments = reveal(macros.expand(self._context.code.command))
        saved_in = Folders(folders.own, working.path, working.root, working.listing)
        script = script_of(arguments)
        if script and (own_script := working.own_version(script)):
            arguments[arguments.index(script)] = own_script
        with tempfile.TemporaryDirectory(dir=working.scratch, ignore_cleanup_errors=True) as folder:
            parsed = ParsedValues(macros.passed_values(self._context.code.command), Path(folder))
            with wandb_agent(self._context, attempt, folders.inputs, folders.own, environment) as variables:
                variables |= parsed.variables
                outputs = (folders.own, working.path)
                launch = Launch(arguments, working.path, environment | variables, outputs, self._old_logs)
                outcome = run_command(self._context, attempt, reporter, launch, saved_in)
            parsed.keep_spelling(folders.inputs)
            reason = parsed.refusal() or self._missed_values(outcome, attempt, folders, parsed)
        if reason:  # the score cannot be trusted, and nor could later ones
            return Outcome(TrialState.FAILED, reason, Cause.BAD_SETUP, at=outcome.at)
        return outcome

    def _missed_values(
        self, outcome: Outcome, attempt: Attempt, folders: TrialFolders, parsed: ParsedValues
    ) -> str | None:
        """Explains the values that could have reached a trial only through W&B, which it never started."""
        has_score_that_counts = outcome.state.is_trained or outcome.state is TrialState.PRUNED
        if not has_score_that_counts or (folders.inputs / WANDB_FILE).exists():
            return None
        if missed := [key for key in self._passing.left_to_wandb if key in attempt.params]:
            return (
                f"the script was never given {', '.join(missed)}: the command does not pass that on, and the script "
                "did not start W&B to read wandb.config. Add ${args} or ${config_file} to the command"
            )
        macros = macros_in(self._context.code.command)
        for passed in parsed.dropped() if self._passing.needs_parser else []:
            # The command may pass it in another way too, as in `${args} --learning-rate=${lr}`.
            is_in_args = passed.key in attempt.params and any(name in ARGUMENT_FORMS for name in macros)
            if macros.count(passed.key) + is_in_args <= 1:
                return (
                    f"the script was never given {passed.key}: it has no option {passed.flag}, and parse_known_args "
                    "dropped that. Use the name of the script's own option, or add this one to the script"
                )
        return None

    def _environment(self, attempt: Attempt) -> dict[str, str]:
        working = self._working
        settings = self._context.settings
        defaults = {"PYTHONHASHSEED": "0", "GIT_OPTIONAL_LOCKS": "0"}  # `git status` would rewrite the user's index
        if os.path.lexists(working.path / ".venv"):
            defaults["UV_NO_SYNC"] = "1"  # or `uv run` would install this copy in the user's environment
        environment = defaults | os.environ | trial_variables(attempt.number, attempt.seed, attempt.repeat)
        environment["PWD"] = str(working.path)
        if "OMP_NUM_THREADS" not in settings.environment.variables:
            environment["OMP_NUM_THREADS"] = str(max(1, int(settings.resources.cpu)))
        if not self._context.gpus:  # Ray narrows this only for a worker that was granted some
            environment["CUDA_VISIBLE_DEVICES"] = ""

        # What would be imported or run from the user's folder comes from the trial's own.
        imported = [*map(str, self._context.code.package_folders), *_own_paths(environment, "PYTHONPATH", working)]
        imported += filter(None, map(working.own_version, self._editable_folders))
        environment["PYTHONPATH"] = os.pathsep.join(imported)
        environment["PATH"] = os.pathsep.join(_own_paths(environment, "PATH", working)) or os.defpath
        return environment
