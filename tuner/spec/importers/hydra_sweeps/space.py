"""Collects the parameters of a Hydra sweep into a space."""

from __future__ import annotations

import math
from typing import Any

from hydra.core.override_parser.types import Glob, IntervalSweep, Override

from tuner.errors import suggest
from tuner.record.values import KeyPath
from tuner.spec.command_line.overrides import COMMAND_LINE
from tuner.spec.files.references import paths_to_suggest
from tuner.spec.importers.hydra_sweeps.composition import LAUNCHER_GROUP, SWEEPER_GROUP
from tuner.spec.importers.hydra_sweeps.ordering import Parameter
from tuner.spec.importers.hydra_sweeps.parameters import parse, translate_old_form, translate_sweep
from tuner.spec.importers.hydra_sweeps.sweep import SWEEPER, Sweep, parsed_parameter
from tuner.spec.space.dimensions import ALLOCATE
from tuner.spec.space.distribution_syntax import parse_distribution
from tuner.spec.space.injection import LOOP


def _space_key(override: Override) -> str:
    """Returns the key of a parameter's entry. It keeps its `+`, and so reaches the application with it."""
    key = override.get_key_element()
    if key.partition(".")[0] == LOOP:  # the application's own parameter, and not a setting of our loop
        key = f"/{key}"
    return ALLOCATE + key


class SweptSpace:
    """The parameters of a sweep, fixed and swept, by their keys in `space`."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._config = sweep.config
        self.by_key: dict[str, Parameter] = {}  # as in Hydra, a key that is given again keeps its first place

    @property
    def entries(self) -> dict[str, Any]:
        return {key: parameter.distribution for key, parameter in self.by_key.items() if parameter.distribution}

    def read(self, *, is_grid: bool) -> None:
        """Reads the sweeper's parameters, and then the command line's."""
        if "params" in self._sweep.sweeper and "search_space" in self._sweep.sweeper:
            self._config.warn(
                (*SWEEPER, "search_space"), "this is not carried over. As in Hydra, `params` replaces it."
            )
        elif "search_space" in self._sweep.sweeper:
            for key, written in self._sweep.block("search_space").items():
                path = (*SWEEPER, "search_space", key)
                with self._sweep.errors_at(path):
                    self._allocate(parse(f"{key}=0"), translate_old_form(written), path, is_grid=is_grid)
        for key, written in self._sweep.block("params").items():
            path = (*SWEEPER, "params", key)
            with self._sweep.errors_at(path):
                if isinstance(written, dict):
                    raise ValueError("`params` is flat. Write nested keys with dots, like `model.lr: choice(1, 2)`.")
                if written is None:
                    raise ValueError("this has no value. Give it a sweep, or write 'null' in quotes.")
                if isinstance(written, list):
                    self._config.warn(path, "as in Hydra, this list is one value. To try each item, write choice(...).")
                self._parameter(parsed_parameter(key, written), path, is_grid=is_grid)
        for argument in self._sweep.arguments:
            place = (argument.get_key_element(),)
            self._config.places[place] = COMMAND_LINE
            with self._sweep.errors_at(place):
                self._parameter(argument, place, is_grid=is_grid)
        if not self.entries and not self._config.faults:
            fix = "Add `params`, like `lr: choice(0.1, 0.01)`, or pass a sweep such as lr=0.1,0.01."
            self._config.fault(SWEEPER, f"nothing is swept. {fix}")

    def _parameter(self, override: Override, path: KeyPath, *, is_grid: bool) -> None:
        key = override.key_or_group
        if key.startswith((SWEEPER_GROUP, LAUNCHER_GROUP, "hydra.launcher")):
            return
        if key in ("hydra.mode", "hydra.run.dir") or key.startswith("hydra.sweep."):
            self._config.warn(path, "this is not carried over. Each trial is a single run, in its own folder.")
        elif not override.is_sweep_override():
            self._warn_of_unknown(override, [override.value()], path)
            self.by_key[_space_key(override)] = Parameter(override)
        else:
            sweep = override.value()
            unused = set(getattr(sweep, "tags", ())) - ({"log"} if isinstance(sweep, IntervalSweep) else set())
            if unused:
                advice = "As in Hydra, only `log` on an interval has an effect."
                self._config.warn(path, f"the tag {min(unused)} is not carried over. {advice}")
            if isinstance(sweep, Glob) and self._sweep.application.has_config_store:
                self._config.warn(path, "this matches only files. Add any options that the code registers to `space`.")
            distribution = translate_sweep(override, self._sweep.application.folder, is_grid=is_grid)
            self._allocate(override, distribution, path, is_grid=is_grid)

    def _allocate(self, override: Override, distribution: dict[str, Any], path: KeyPath, *, is_grid: bool) -> None:
        if math.isinf(parse_distribution(distribution).size) and is_grid:
            raise ValueError("a grid cannot try all of an interval. Use range() or choice(), or an Optuna sampler.")
        self._warn_of_unknown(override, distribution.get("choice", []), path)
        self.by_key[_space_key(override)] = Parameter(override, distribution)

    def _warn_of_unknown(self, override: Override, values: list[Any], path: KeyPath) -> None:
        """Warns of a key or an option that no file has. It is no error, since configs can come from elsewhere."""
        key = override.key_or_group
        if (
            self._sweep.application.has_config_store
            or not self._sweep.application.primary
            or key.startswith(("hydra.", "hydra/"))
        ):
            return
        if self._sweep.composition.is_group(key):
            options = [file.stem for file in (self._sweep.composition.folder / key).glob("*.yaml")]
            for name in values:
                if isinstance(name, str) and "/" not in name and name.removesuffix(".yaml") not in options:
                    self._config.warn(path, f"the group has no file for {name!r}. {suggest(name, options)}")
        elif not override.is_add() and not override.is_force_add() and not self._sweep.has_key(key):
            fix = f"To add it, write +{key}. {suggest(key, paths_to_suggest(self._sweep.configs[0]))}"
            self._config.warn(path, f"the application's config files have no such key. {fix}")
