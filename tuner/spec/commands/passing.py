"""Which of a trial's values a command is given, and how. A run records this, so that it shows what really ran."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from tuner.record.values import copied
from tuner.spec.commands.script_parser import Option, ScriptParser
from tuner.spec.files.references import MISSING
from tuner.spec.space.injection import BASE, InjectionTarget, TargetIndex

if TYPE_CHECKING:
    from tuner.record.events import DriverStarted


@dataclass(frozen=True)
class Passing:
    """How a command gets its values.

    Attributes:
        parser: How its script reads arguments.
        run_keys: The keys that `runs` sets outside the space. The other trials pass the base's values for them.
        left_to_wandb: The tuned keys that no macro passes, so that the script has to read them from `wandb.config`.
        named_paths: The paths in the config that reach the script whatever branch a trial takes. "" is all of it.
        needs_parser: Whether an option that argparse drops is lost, as the script has no other way to its value.
        passes_base_values: Whether a trial also gets the base's value for each active key that it does not set.
    """

    parser: ScriptParser = field(default_factory=ScriptParser)
    run_keys: list[str] = field(default_factory=list)
    left_to_wandb: list[str] = field(default_factory=list)
    named_paths: list[str] = field(default_factory=list)
    needs_parser: bool = False
    passes_base_values: bool = True

    def as_json(self) -> dict[str, Any]:
        """Returns what the ledger holds."""
        return asdict(self)

    @classmethod
    def of(cls, driver: DriverStarted) -> Passing:
        """Returns what a driver has recorded."""
        if driver.arguments is None:  # there is no command
            return cls(passes_base_values=False)
        fields = dict(driver.arguments)
        parser = fields.pop("parser")
        options = {key: Option(**option) for key, option in parser["options"].items()}
        return cls(ScriptParser(parser["overrides"], options, parser["is_sweep"]), **fields)


def _target(index: TargetIndex, key: str) -> InjectionTarget | None:
    try:
        return index.find(key)
    except ValueError:  # a branch sets it within a mapping that the base does not have
        return None


class _ActiveKeys:
    """Finds the keys of a recorded space that are active in one trial, which need not be a point of that space."""

    def __init__(self, driver: DriverStarted, params: Mapping[str, Any], config: dict[str, Any]) -> None:
        self._space = driver.space
        self._index = TargetIndex(driver.base)
        self._params = params
        self._config = config

    def value(self, key: str) -> Any:
        if key in self._params:
            return self._params[key]
        target = _target(self._index, key)
        return target.value_in(self._config, {}) if target else MISSING

    def dimensions(self, under: dict[str, int]) -> list[dict[str, Any]]:
        """Returns the `allocate|` entries of a branch, with those of the best-fitting branch of each choice in it."""
        found = []
        for name, dimension in self._space.items():
            if dimension["under"] != under:
                continue
            if "branches" in dimension:
                branches = [self.dimensions(under | {name: index}) for index in range(dimension["branches"])]
                found += max(branches, key=self._fit)
            else:
                found.append(dimension)
        return found

    def _fit(self, branch: list[dict[str, Any]]) -> tuple[int, int, int]:
        """Ranks a branch by its constants, as in `optimizer: sgd`, and then by how many of its keys the trial sets."""
        choices = [entry for entry in branch if "options" in entry]
        contradicted = [choice for choice in choices if self.value(choice["label"]) not in choice["options"]]
        contradicted_constants = sum(len(choice["options"]) == 1 for choice in contradicted)
        given = sum(entry["label"] in self._params for entry in branch)
        return -contradicted_constants, given, -len(contradicted)


def passed_params(driver: DriverStarted, params: Mapping[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Returns a trial's own values, with the base's for each other key that is active in it.

    Example:
        For the entry `{allocate|lr: 0.2}` of `runs`, in a space that also tunes `wd`, this gives both `lr` and `wd`.
    """
    passing = Passing.of(driver)
    if not passing.passes_base_values:
        return dict(params)
    active = _ActiveKeys(driver, params, config)
    keys = [*(dimension["label"] for dimension in active.dimensions({})), *passing.run_keys]
    values = {key: active.value(key) for key in keys}
    if not values.keys() - params.keys():
        return dict(params)
    return {key: value for key, value in values.items() if value is not MISSING} | dict(params)


def config_as_passed(driver: DriverStarted, params: Mapping[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config without the base's values for the branches that the trial did not take and was not told of."""
    passing = Passing.of(driver)
    if not passing.passes_base_values:
        return config
    index = TargetIndex(driver.base)
    passed = passed_params(driver, params, config)
    targets = [_target(index, key) for key in passed]
    reached = [*passing.named_paths, *(name for target in targets if target for name in target.names)]
    shown: dict[str, Any] = copied(config)
    for key in {dimension["label"] for dimension in driver.space.values() if "branches" not in dimension}:
        target = _target(index, key)
        if target is None or target.overlaps_any(reached):
            continue
        for block, *path in target.paths:
            if block == BASE:
                _remove(shown, path)
    return shown


def _remove(config: Any, path: list[Any]) -> None:
    key, *rest = path
    if not isinstance(config, dict) or key not in config:
        return
    if rest:
        _remove(config[key], rest)
    else:
        del config[key]
