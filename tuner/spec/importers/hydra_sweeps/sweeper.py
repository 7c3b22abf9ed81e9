"""Translates the settings of Hydra's sweeper into those of a search."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tuner.errors import InputError, suggest
from tuner.record.values import KeyPath
from tuner.spec.files.references import look_up
from tuner.spec.files.scalars import without_quotes
from tuner.spec.importers.hydra_sweeps.composition import LAUNCHER_GROUP, SAMPLER_GROUP, SWEEPER_GROUP
from tuner.spec.importers.hydra_sweeps.sweep import SWEEPER, Sweep
from tuner.spec.settings.types import CLASS

# What the hook in a command's Python calls its source and its metric.
SERIES = "hydra.main"
METRIC = "return_value"

DEFAULT_TRIALS = 20  # as in the Optuna sweeper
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
OPTUNA_KEYS = ("direction", "n_trials", "n_jobs", "sampler", "study_name", "search_space")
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


class Sweeper:
    """The `hydra.sweeper` of a sweep, apart from its parameters."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._config = sweep.config

    def is_optuna(self) -> bool:
        """Returns whether the sweeper is Optuna's. Raises InputError if it is not the basic one either."""
        option = self._sweep.composition.choices.get(SWEEPER_GROUP)
        if any(file.match(f"{SWEEPER_GROUP}/{option}.yaml") for file in self._sweep.composition.files):
            option = None  # the project's own name for it
        named = str(self._sweep.sweeper.get("_target_") or option or "")
        if named and not _KNOWN_SWEEPER.fullmatch(named):
            fix = "Write its space as `params` of the Optuna sweeper, or as the `space` of a search file."
            self._config.fault(SWEEPER, f"only the basic and the Optuna sweeper are read, and this is {named}. {fix}")
        elif "optuna_config" in self._sweep.sweeper:
            fix = "Move its keys up into `sweeper`, and write the sampler as a mapping with `_target_` and `seed`."
            self._config.fault((*SWEEPER, "optuna_config"), f"this is the layout of Hydra 1.0. {fix}")
        elif named:
            return "optuna" in named.lower()
        else:  # the command line may have chosen it
            return any(key in self._sweep.sweeper for key in OPTUNA_KEYS)
        raise InputError(*self._config.faults)

    def name_the_rest(self, known: Sequence[str]) -> None:
        for key in self._sweep.sweeper:
            if key not in known:
                advice = _NOT_CARRIED_OVER.get(key) or suggest(str(key), known)
                self._config.warn((*SWEEPER, key), f"this is not carried over. {advice}")
        launcher = look_up(self._config.data, "hydra.launcher")
        if isinstance(launcher, dict) or self._sweep.composition.choices.get(LAUNCHER_GROUP, "basic") != "basic":
            advice = "Trials run on Ray, so set `resources` and search.concurrency."
            self._config.warn(("hydra", "launcher"), f"this is not carried over. {advice}")
        if isinstance(look_up(self._config.data, "hydra.callbacks"), dict):
            advice = "Each trial is a single run, so on_multirun_start and on_multirun_end are never called."
            self._config.warn(("hydra", "callbacks"), f"these are carried over only in part. {advice}")

    def directions(self) -> dict[str, Any]:
        written = self._sweep.sweeper.get("direction", "minimize")
        modes = [_MODES.get(str(direction)) for direction in (written if isinstance(written, list) else [written])]
        if not modes or None in modes:
            message = f"expected minimize, maximize or a list of those, got {written!r:.80}."
            self._config.fault((*SWEEPER, "direction"), message)
            return {}
        if len(modes) == 1:
            return {"mode": modes[0]}
        first, *also = ({"metric": f"{METRIC}_{index}", "mode": mode} for index, mode in enumerate(modes))
        return first | {"also": also}

    def optuna_search(self) -> dict[str, Any]:
        search: dict[str, Any] = {
            "trials": self._whole(self._sweep.sweeper.get("n_trials", DEFAULT_TRIALS), ("n_trials",), 1)
        }
        if self._sweep.sweeper.get("n_jobs", -1) != -1:
            search["concurrency"] = self._whole(self._sweep.sweeper["n_jobs"], ("n_jobs",), 1)
        sampler = _as_instance(self._sweep.block("sampler"))
        if "seed" in sampler:
            search["seed"] = self._whole(sampler.pop("seed"), ("sampler", "seed"), 0)
        option = str(self._sweep.composition.choices.get(SAMPLER_GROUP, "tpe"))
        if CLASS not in sampler and option not in _SAMPLERS:
            self._config.fault((*SWEEPER, "sampler"), f"there is no sampler {option!r}. {suggest(option, _SAMPLERS)}")
        name = str(sampler.pop(CLASS, f"optuna.samplers.{_SAMPLERS.get(option)}"))
        if name == "optuna.samplers.GridSampler":
            return {"method": "grid"} | search
        if name == "optuna.samplers.MOTPESampler":
            advice = "Optuna has merged it into TPESampler, which takes its place with its own defaults."
            self._config.warn((*SWEEPER, "sampler"), f"MOTPESampler is not carried over. {advice}")
            return search | {"sampler": {CLASS: "optuna.samplers.TPESampler"}}
        if name == "optuna.samplers.TPESampler":
            sampler.setdefault("multivariate", False)  # the sweeper's default, which is not Optuna's
        return search | {"sampler": {CLASS: name, **sampler}}

    def _whole(self, written: Any, path: KeyPath, least: int) -> int:
        number = without_quotes(written)
        if type(number) is int and number >= least:
            return number
        fix = f"Correct it, or pass {'.'.join((*SWEEPER, *path))}=N."
        self._config.fault((*SWEEPER, *path), f"expected a whole number from {least} up, got {written!r:.80}. {fix}")
        return least
