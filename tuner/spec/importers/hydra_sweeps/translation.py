"""Translates the config of a Hydra sweep into a search file. Errors and warnings point at the config's lines."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from tuner.errors import Fault, InputError
from tuner.spec.command_line.overrides import COMMAND_LINE
from tuner.spec.commands.macros import MACRO
from tuner.spec.files.document import Document
from tuner.spec.importers.hydra_sweeps.composition import SAMPLER_GROUP
from tuner.spec.importers.hydra_sweeps.ordering import fixed_words
from tuner.spec.importers.hydra_sweeps.parameters import parse
from tuner.spec.importers.hydra_sweeps.space import SweptSpace
from tuner.spec.importers.hydra_sweeps.sweep import SWEEPER, Sweep
from tuner.spec.importers.hydra_sweeps.sweeper import METRIC, OPTUNA_KEYS, SERIES, Sweeper
from tuner.spec.settings.types import CLASS
from tuner.spec.space.distribution_syntax import parse_distribution

_ONE_RUN = (
    "hydra.mode=RUN",
    'hydra.run.dir="${trial_dir}"',  # in quotes, since a path may hold a comma or the like
    "hydra.job.num=${envvar:TUNER_TRIAL}",
    "hydra.job.id=${envvar:TUNER_TRIAL}",
)


def _as_text(words: list[str]) -> list[str]:
    return [MACRO.sub(lambda match: f"${match[0]}", word) for word in words]


class _Translator:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._config = sweep.config
        self._sweeper = Sweeper(sweep)
        self._space = SweptSpace(sweep)

    def translate(self, *, has_mode: bool) -> dict[str, Any]:
        """Returns the search file's data, whose command lacks the program."""
        objective = {"metric": METRIC, "mode": "min", "series": SERIES}
        search: dict[str, Any] = {"method": "grid"}
        is_optuna = self._sweeper.is_optuna()
        if is_optuna:
            objective |= self._sweeper.directions()
            search = self._sweeper.optuna_search()
        elif not has_mode:
            fix = "For the highest, pass objective.mode=max. If main returns nothing, pass objective.metric=NAME."
            self._config.warn(SWEEPER, f"the basic sweeper has no direction, so the lowest score wins. {fix}")
        self._sweeper.name_the_rest(("_target_", "params", *(OPTUNA_KEYS if is_optuna else ())))
        self._space.read(is_grid="method" in search)
        if is_optuna and "method" in search:
            self._limit_grid(search)

        data = {"command": self._command(is_optuna=is_optuna), "objective": objective, "space": self._space.entries}
        if name := self._sweep.sweeper.get("study_name"):
            if "${" in str(name):
                self._config.warn((*SWEEPER, "study_name"), "this is not carried over, since it cannot be resolved.")
            else:
                data = {"name": re.sub(r"[/\\\x00-\x1f]", "-", str(name)), **data}
        # A score that comes at the end leaves nothing to stop early, and Hydra never does.
        return data | {"search": search | {"halving": False}, "plateau": False}

    def _command(self, *, is_optuna: bool) -> list[str]:
        parameters = list(self._space.by_key.values())
        if is_optuna:  # that sweeper passes the fixed values last
            parameters.sort(key=lambda parameter: not parameter.distribution)
        words = _as_text(self._sweep.selecting_words)
        if any(word.startswith(f"{SAMPLER_GROUP}=") for word in words):
            words.insert(0, "--config-dir=${hydra_stand_ins}")
        with self._sweep.errors_at((*SWEEPER, "params")):
            before, after = fixed_words(parameters, self._sweep.composition.is_group)
            words += [*_as_text(before), "${args_no_hyphens}", *_as_text(after)]
        return [*words, *_ONE_RUN]

    def _limit_grid(self, search: dict[str, Any]) -> None:
        """Optuna takes a grid's points in random order, which matters if there are too few trials for all."""
        if search["trials"] < math.prod(parse_distribution(entry).size for entry in self._space.entries.values()):
            del search["method"]
            search["sampler"] = {CLASS: "optuna.samplers.BruteForceSampler"}


def as_search(sweep: Path, program: Path, arguments: Sequence[str], *, has_mode: bool) -> Document:
    """Returns the search file that a Hydra sweep stands for, with its warnings. Its command lacks the program.

    Args:
        sweep: The file that configures the sweeper.
        program: The application's script.
        arguments: Hydra's overrides, as they would follow `--multirun`.
        has_mode: Whether the user has said which scores are better.

    Raises:
        InputError: With every error in the sweep.
    """
    read = Sweep(sweep.resolve(), program.resolve(), _overrides(arguments))
    data = _Translator(read).translate(has_mode=has_mode)
    config = read.config
    if config.faults:
        raise InputError(*config.faults)
    return Document(data, {(): config.place((*SWEEPER, "sampler"))}, warnings=config.warnings)


def keys_of_application(sweep: Path, program: Path, arguments: Sequence[str], keys: set[str]) -> set[str]:
    """Returns those of the keys that the application has. The other parameters are those of `as_search`."""
    application = Sweep(sweep.resolve(), program.resolve(), _overrides(arguments))
    return set(filter(application.has_key, keys))


def _overrides(arguments: Sequence[str]) -> list[Override]:
    overrides = []
    for argument in arguments:
        try:
            overrides.append(parse(argument))
        except ValueError as error:
            raise InputError(Fault(COMMAND_LINE, argument.partition("=")[0], str(error))) from None
        if overrides[-1].is_sweep_override() and overrides[-1].key_or_group.startswith("hydra.sweeper"):
            fix = "To sweep a key of the application, pass it by its own name, like lr=0.1,0.01."
            raise InputError(Fault(COMMAND_LINE, overrides[-1].key_or_group, f"this takes one value. {fix}"))
    return overrides
