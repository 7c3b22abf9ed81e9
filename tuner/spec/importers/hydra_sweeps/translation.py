"""Translates the config of a Hydra sweep into a search file. Errors and warnings point at the config's lines."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Glob, IntervalSweep, Override

from tuner.errors import Fault, InputError, suggest
from tuner.record.values import KeyPath, fingerprint
from tuner.spec.command_line.overrides import COMMAND_LINE
from tuner.spec.commands.macros import MACRO
from tuner.spec.commands.override_syntax import hydra_text
from tuner.spec.files.document import Document
from tuner.spec.files.references import MISSING, BadReference, Resolver, look_up, paths_to_suggest
from tuner.spec.files.scalars import without_quotes
from tuner.spec.importers.hydra_sweeps.application import Application, compose, find_application
from tuner.spec.importers.hydra_sweeps.composition import (
    LAUNCHER_GROUP,
    SAMPLER_GROUP,
    SWEEPER_GROUP,
    Composition,
    Default,
)
from tuner.spec.importers.hydra_sweeps.ordering import Parameter, fixed_words
from tuner.spec.importers.hydra_sweeps.parameters import parse, translate_old_form, translate_sweep
from tuner.spec.settings.types import CLASS
from tuner.spec.space.dimensions import ALLOCATE
from tuner.spec.space.distribution_syntax import parse_distribution
from tuner.spec.space.injection import LOOP

# What the hook in a command's Python calls its source and its metric.
SERIES = "hydra.main"
METRIC = "return_value"

SWEEPER = ("hydra", "sweeper")
DEFAULT_TRIALS = 20  # as in the Optuna sweeper
_ONE_RUN = (
    "hydra.mode=RUN",
    'hydra.run.dir="${trial_dir}"',  # in quotes, since a path may hold a comma or the like
    "hydra.job.num=${envvar:TUNER_TRIAL}",
    "hydra.job.id=${envvar:TUNER_TRIAL}",
)
_KNOWN_SWEEPER = re.compile(r"optuna|basic|.*\.(Optuna|Basic)Sweeper")  # by its option or its class
_MODES = {"minimize": "min", "maximize": "max"}
_SAMPLERS = {
    "tpe": "TPESampler",
    "motpe": "MOTPESampler",
    "random": "RandomSampler",
    "cmaes": "CmaEsSampler",
    "nsgaii": "NSGAIISampler",
    "nsgaiii": "NSGAIIISampler",
    "gp": "GPSampler",
    "qmc": "QMCSampler",
    "grid": "GridSampler",
    "bruteforce": "BruteForceSampler",
}
_OPTUNA_KEYS = ("direction", "n_trials", "n_jobs", "sampler", "study_name", "search_space")
_NOT_CARRIED_OVER = {
    "storage": "The run's folder holds the record. To start from a study's results, see search.learn_from.",
    "max_failure_rate": "A failed trial counts as the worst, and the search stops if its first five fail alike.",
    "max_batch_size": "To limit the trials that run at once, set search.concurrency.",
    "custom_search_space": "The keys that this function suggests are NOT tuned. Add them to `space`.",
}


def _as_instance(written: Any) -> Any:
    """Respells what Hydra would instantiate. A null stands for an argument's default."""
    if not isinstance(written, dict):
        return without_quotes(written)
    given = {key: value for key, value in written.items() if value is not None and key != "_partial_"}
    return {CLASS if key == "_target_" else key: _as_instance(value) for key, value in given.items()}


def _composed(application: Application, sweep: Path, arguments: list[Override]) -> tuple[Composition, list[str]]:
    """Returns what `compose` does, for these arguments' choices of config groups."""
    fixed = [argument for argument in arguments if not argument.is_sweep_override() and not argument.is_delete()]
    choices = {argument.get_key_element(): argument.value() for argument in fixed}
    appended = [Default(added.key_or_group, added.value(), added.package or "") for added in fixed if added.is_add()]
    return compose(application, sweep, choices, appended)


def _as_text(words: list[str]) -> list[str]:
    return [MACRO.sub(lambda match: f"${match[0]}", word) for word in words]


class _Translator:
    def __init__(self, sweep: Path, program: Path, arguments: list[Override]) -> None:
        self._application = find_application(program, sweep)
        self._sweep = sweep
        self._composition, self._selecting_words = _composed(self._application, sweep, arguments)
        for argument in arguments:
            if not argument.is_sweep_override() and not self._composition.is_group(argument.key_or_group):
                self._set_from_command_line(argument)
        self._arguments = [argument for argument in arguments if not argument.key_or_group.startswith("hydra.sweeper")]
        self.config = self._composition.document
        self._sweeper = self._resolved_sweeper()
        self._by_key: dict[str, Parameter] = {}  # as in Hydra, a key that is given again keeps its first place

    @property
    def _space(self) -> dict[str, Any]:
        return {key: parameter.distribution for key, parameter in self._by_key.items() if parameter.distribution}

    def has_key(self, key: str) -> bool:
        """Returns whether the application has a key or a group in any trial, as far as its files show."""
        return self._composition.is_group(key) or any(look_up(config, key) is not MISSING for config in self._configs)

    @cached_property
    def _configs(self) -> list[Any]:
        """The config with each option that the sweep gives a group, and with each value that it adds."""
        overrides = list(self._arguments)
        params = self._sweeper.get("params")
        for key, written in params.items() if isinstance(params, dict) else ():
            with suppress(ValueError):  # translating it reports the error
                overrides.append(_parsed_parameter(key, written))
        compositions = [_composed(self._application, self._sweep, self._arguments)[0]]
        added = Composition(self._composition.folder, {})
        for override in overrides:
            if self._composition.is_group(override.key_or_group):
                for option in self._values_of(override):
                    chosen = parse(f"{override.get_key_element()}={hydra_text(option)}")
                    compositions.append(_composed(self._application, self._sweep, [*self._arguments, chosen])[0])
            elif override.is_add() or override.is_force_add():
                for value in self._values_of(override) or [None]:
                    added.set(tuple(override.key_or_group.split(".")), value, COMMAND_LINE)
        return [composition.document.data for composition in (*compositions, added)]

    def _values_of(self, override: Override) -> list[Any]:
        """Returns the values that an override lists."""
        if not override.is_sweep_override():
            return [override.value()]
        with suppress(ValueError):  # translating it reports the error
            return list(translate_sweep(override, self._application.folder, is_grid=False).get("choice", []))
        return []

    def translate(self, *, has_mode: bool) -> dict[str, Any]:
        """Returns the search file's data, whose command lacks the program."""
        objective = {"metric": METRIC, "mode": "min", "series": SERIES}
        search: dict[str, Any] = {"method": "grid"}
        is_optuna = self._is_optuna()
        if is_optuna:
            objective |= self._directions()
            search = self._optuna_search()
        elif not has_mode:
            fix = "For the highest, pass objective.mode=max. If main returns nothing, pass objective.metric=NAME."
            self.config.warn(SWEEPER, f"the basic sweeper has no direction, so the lowest score wins. {fix}")
        self._name_the_rest(("_target_", "params", *(_OPTUNA_KEYS if is_optuna else ())))
        self._parameters(is_grid="method" in search)
        if is_optuna and "method" in search:
            self._limit_grid(search)

        data = {"command": self._command(is_optuna=is_optuna), "objective": objective, "space": self._space}
        if name := self._sweeper.get("study_name"):
            if "${" in str(name):
                self.config.warn((*SWEEPER, "study_name"), "this is not carried over, since it cannot be resolved.")
            else:
                data = {"name": re.sub(r"[/\\\x00-\x1f]", "-", str(name)), **data}
        # A score that comes at the end leaves nothing to stop early, and Hydra never does.
        return data | {"search": search | {"halving": False}, "plateau": False}

    def _command(self, *, is_optuna: bool) -> list[str]:
        parameters = list(self._by_key.values())
        if is_optuna:  # that sweeper passes the fixed values last
            parameters.sort(key=lambda parameter: not parameter.distribution)
        words = _as_text(self._selecting_words)
        if any(word.startswith(f"{SAMPLER_GROUP}=") for word in words):
            words.insert(0, "--config-dir=${hydra_stand_ins}")
        with self._errors_at((*SWEEPER, "params")):
            before, after = fixed_words(parameters, self._composition.is_group)
            words += [*_as_text(before), "${args_no_hyphens}", *_as_text(after)]
        return [*words, *_ONE_RUN]

    @contextmanager
    def _errors_at(self, path: KeyPath) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.config.fault(path, str(error))

    def _set_from_command_line(self, argument: Override) -> None:
        key = argument.key_or_group
        in_params = key.startswith("hydra.sweeper.params.")  # whose keys have dots of their own
        path = tuple(key.split(".", 3 if in_params else -1))
        if not argument.is_delete():
            self._composition.set(path, argument.value(), COMMAND_LINE)
        elif isinstance(parent := look_up(self._composition.document.data, ".".join(path[:-1])), dict):
            parent.pop(path[-1], None)

    def _resolved_sweeper(self) -> dict[str, Any]:
        written = look_up(self.config.data, "hydra.sweeper")
        try:
            sweeper = Resolver(self.config.data).resolve(written, SWEEPER)
        except BadReference as error:
            self.config.fault(error.path, str(error))
            raise InputError(*self.config.faults) from None
        if not isinstance(sweeper, dict):
            return {}
        return {key: value for key, value in sweeper.items() if value is not None}

    def _block(self, key: str) -> dict[Any, Any]:
        block = self._sweeper.get(key, {})
        if isinstance(block, dict):
            return block
        self.config.fault((*SWEEPER, key), f"expected a mapping, got {block!r:.80}. Write one `key: value` on a line.")
        return {}

    def _is_optuna(self) -> bool:
        """Returns whether the sweeper is Optuna's. Raises InputError if it is not the basic one either."""
        option = self._composition.choices.get(SWEEPER_GROUP)
        if any(file.match(f"{SWEEPER_GROUP}/{option}.yaml") for file in self._composition.files):
            option = None  # the project's own name for it
        named = str(self._sweeper.get("_target_") or option or "")
        if named and not _KNOWN_SWEEPER.fullmatch(named):
            fix = "Write its space as `params` of the Optuna sweeper, or as the `space` of a search file."
            self.config.fault(SWEEPER, f"only the basic and the Optuna sweeper are read, and this is {named}. {fix}")
        elif "optuna_config" in self._sweeper:
            fix = "Move its keys up into `sweeper`, and write the sampler as a mapping with `_target_` and `seed`."
            self.config.fault((*SWEEPER, "optuna_config"), f"this is the layout of Hydra 1.0. {fix}")
        elif named:
            return "optuna" in named.lower()
        else:  # the command line may have chosen it
            return any(key in self._sweeper for key in _OPTUNA_KEYS)
        raise InputError(*self.config.faults)

    def _name_the_rest(self, known: Sequence[str]) -> None:
        for key in self._sweeper:
            if key not in known:
                advice = _NOT_CARRIED_OVER.get(key) or suggest(str(key), known)
                self.config.warn((*SWEEPER, key), f"this is not carried over. {advice}")
        launcher = look_up(self.config.data, "hydra.launcher")
        if isinstance(launcher, dict) or self._composition.choices.get(LAUNCHER_GROUP, "basic") != "basic":
            advice = "Trials run on Ray, so set `resources` and search.concurrency."
            self.config.warn(("hydra", "launcher"), f"this is not carried over. {advice}")
        if isinstance(look_up(self.config.data, "hydra.callbacks"), dict):
            advice = "Each trial is a single run, so on_multirun_start and on_multirun_end are never called."
            self.config.warn(("hydra", "callbacks"), f"these are carried over only in part. {advice}")

    def _directions(self) -> dict[str, Any]:
        written = self._sweeper.get("direction", "minimize")
        modes = [_MODES.get(str(direction)) for direction in (written if isinstance(written, list) else [written])]
        if not modes or None in modes:
            message = f"expected minimize, maximize or a list of those, got {written!r:.80}."
            self.config.fault((*SWEEPER, "direction"), message)
            return {}
        if len(modes) == 1:
            return {"mode": modes[0]}
        first, *also = ({"metric": f"{METRIC}_{index}", "mode": mode} for index, mode in enumerate(modes))
        return first | {"also": also}

    def _whole(self, written: Any, path: KeyPath, least: int) -> int:
        number = without_quotes(written)
        if type(number) is int and number >= least:
            return number
        fix = f"Correct it, or pass {'.'.join((*SWEEPER, *path))}=N."
        self.config.fault((*SWEEPER, *path), f"expected a whole number from {least} up, got {written!r:.80}. {fix}")
        return least

    def _optuna_search(self) -> dict[str, Any]:
        search: dict[str, Any] = {
            "trials": self._whole(self._sweeper.get("n_trials", DEFAULT_TRIALS), ("n_trials",), 1)
        }
        if self._sweeper.get("n_jobs", -1) != -1:
            search["concurrency"] = self._whole(self._sweeper["n_jobs"], ("n_jobs",), 1)
        sampler = _as_instance(self._block("sampler"))
        if "seed" in sampler:
            search["seed"] = self._whole(sampler.pop("seed"), ("sampler", "seed"), 0)
        option = str(self._composition.choices.get(SAMPLER_GROUP, "tpe"))
        if CLASS not in sampler and option not in _SAMPLERS:
            self.config.fault((*SWEEPER, "sampler"), f"there is no sampler {option!r}. {suggest(option, _SAMPLERS)}")
        name = str(sampler.pop(CLASS, f"optuna.samplers.{_SAMPLERS.get(option)}"))
        if name == "optuna.samplers.GridSampler":
            return {"method": "grid"} | search
        if name == "optuna.samplers.MOTPESampler":
            advice = "Optuna has merged it into TPESampler, which takes its place with its own defaults."
            self.config.warn((*SWEEPER, "sampler"), f"MOTPESampler is not carried over. {advice}")
            return search | {"sampler": {CLASS: "optuna.samplers.TPESampler"}}
        if name == "optuna.samplers.TPESampler":
            sampler.setdefault("multivariate", False)  # the sweeper's default, which is not Optuna's
        return search | {"sampler": {CLASS: name, **sampler}}

    def _limit_grid(self, search: dict[str, Any]) -> None:
        """Optuna takes a grid's points in random order, which matters if there are too few trials for all."""
        if search["trials"] < math.prod(parse_distribution(entry).size for entry in self._space.values()):
            del search["method"]
            search["sampler"] = {CLASS: "optuna.samplers.BruteForceSampler"}

    def _parameters(self, *, is_grid: bool) -> None:
        if "params" in self._sweeper and "search_space" in self._sweeper:
            self.config.warn((*SWEEPER, "search_space"), "this is not carried over. As in Hydra, `params` replaces it.")
        elif "search_space" in self._sweeper:
            for key, written in self._block("search_space").items():
                path = (*SWEEPER, "search_space", key)
                with self._errors_at(path):
                    self._allocate(parse(f"{key}=0"), translate_old_form(written), path, is_grid=is_grid)
        for key, written in self._block("params").items():
            path = (*SWEEPER, "params", key)
            with self._errors_at(path):
                if isinstance(written, dict):
                    raise ValueError("`params` is flat. Write nested keys with dots, like `model.lr: choice(1, 2)`.")
                if written is None:
                    raise ValueError("this has no value. Give it a sweep, or write 'null' in quotes.")
                if isinstance(written, list):
                    self.config.warn(path, "as in Hydra, this list is one value. To try each item, write choice(...).")
                self._parameter(_parsed_parameter(key, written), path, is_grid=is_grid)
        for argument in self._arguments:
            place = (argument.get_key_element(),)
            self.config.places[place] = COMMAND_LINE
            with self._errors_at(place):
                self._parameter(argument, place, is_grid=is_grid)
        if not self._space and not self.config.faults:
            fix = "Add `params`, like `lr: choice(0.1, 0.01)`, or pass a sweep such as lr=0.1,0.01."
            self.config.fault(SWEEPER, f"nothing is swept. {fix}")

    def _parameter(self, override: Override, path: KeyPath, *, is_grid: bool) -> None:
        key = override.key_or_group
        if key.startswith((SWEEPER_GROUP, LAUNCHER_GROUP, "hydra.launcher")):
            return
        if key in ("hydra.mode", "hydra.run.dir") or key.startswith("hydra.sweep."):
            self.config.warn(path, "this is not carried over. Each trial is a single run, in its own folder.")
        elif not override.is_sweep_override():
            self._warn_of_unknown(override, [override.value()], path)
            self._by_key[_space_key(override)] = Parameter(override)
        else:
            sweep = override.value()
            unused = set(getattr(sweep, "tags", ())) - ({"log"} if isinstance(sweep, IntervalSweep) else set())
            if unused:
                advice = "As in Hydra, only `log` on an interval has an effect."
                self.config.warn(path, f"the tag {min(unused)} is not carried over. {advice}")
            if isinstance(sweep, Glob) and self._application.has_config_store:
                self.config.warn(path, "this matches only files. Add any options that the code registers to `space`.")
            distribution = translate_sweep(override, self._application.folder, is_grid=is_grid)
            self._allocate(override, distribution, path, is_grid=is_grid)

    def _allocate(self, override: Override, distribution: dict[str, Any], path: KeyPath, *, is_grid: bool) -> None:
        if math.isinf(parse_distribution(distribution).size) and is_grid:
            raise ValueError("a grid cannot try all of an interval. Use range() or choice(), or an Optuna sampler.")
        options = distribution.get("choice", [])
        if len(set(map(fingerprint, options))) < len(options):
            self.config.warn(path, "equal values, such as 1 and 1.0, count as one, since no config is trained twice.")
        self._warn_of_unknown(override, options, path)
        self._by_key[_space_key(override)] = Parameter(override, distribution)

    def _warn_of_unknown(self, override: Override, values: list[Any], path: KeyPath) -> None:
        """Warns of a key or an option that no file has. It is no error, since configs can come from elsewhere."""
        key = override.key_or_group
        if self._application.has_config_store or not self._application.primary or key.startswith(("hydra.", "hydra/")):
            return
        if self._composition.is_group(key):
            options = [file.stem for file in (self._composition.folder / key).glob("*.yaml")]
            for name in values:
                if isinstance(name, str) and "/" not in name and name.removesuffix(".yaml") not in options:
                    self.config.warn(path, f"the group has no file for {name!r}. {suggest(name, options)}")
        elif not override.is_add() and not override.is_force_add() and not self.has_key(key):
            fix = f"To add it, write +{key}. {suggest(key, paths_to_suggest(self._configs[0]))}"
            self.config.warn(path, f"the application's config files have no such key. {fix}")


def _parsed_parameter(key: str, written: Any) -> Override:
    return parse(f"{key}={written if isinstance(written, str) else hydra_text(written)}")


def _space_key(override: Override) -> str:
    """Returns the key of a parameter's entry. It keeps its `+`, and so reaches the application with it."""
    key = override.get_key_element()
    if key.partition(".")[0] == LOOP:  # the application's own parameter, and not a setting of our loop
        key = f"/{key}"
    return ALLOCATE + key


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
    translator = _Translator(sweep.resolve(), program.resolve(), _overrides(arguments))
    data = translator.translate(has_mode=has_mode)
    config = translator.config
    if config.faults:
        raise InputError(*config.faults)
    return Document(data, {(): config.place((*SWEEPER, "sampler"))}, warnings=config.warnings)


def keys_of_application(sweep: Path, program: Path, arguments: Sequence[str], keys: set[str]) -> set[str]:
    """Returns those of the keys that the application has. The other parameters are those of `as_search`."""
    application = _Translator(sweep.resolve(), program.resolve(), _overrides(arguments))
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
