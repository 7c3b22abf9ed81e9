"""A sweep's config as Hydra would compose it, with the command line applied."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from tuner.errors import InputError
from tuner.record.values import KeyPath
from tuner.spec.command_line.overrides import COMMAND_LINE
from tuner.spec.commands.override_syntax import hydra_text
from tuner.spec.files.references import MISSING, BadReference, Resolver, look_up
from tuner.spec.importers.hydra_sweeps.application import Application, compose, find_application
from tuner.spec.importers.hydra_sweeps.composition import Composition, Default
from tuner.spec.importers.hydra_sweeps.parameters import parse, translate_sweep

SWEEPER = ("hydra", "sweeper")


def _composed(application: Application, sweep: Path, arguments: list[Override]) -> tuple[Composition, list[str]]:
    """Returns what `compose` does, for these arguments' choices of config groups."""
    fixed = [argument for argument in arguments if not argument.is_sweep_override() and not argument.is_delete()]
    choices = {argument.get_key_element(): argument.value() for argument in fixed}
    appended = [Default(added.key_or_group, added.value(), added.package or "") for added in fixed if added.is_add()]
    return compose(application, sweep, choices, appended)


def parsed_parameter(key: str, written: Any) -> Override:
    return parse(f"{key}={written if isinstance(written, str) else hydra_text(written)}")


class Sweep:
    """A sweep, with the application that it runs.

    Args:
        sweep: The file that configures the sweeper.
        program: The application's script.
        arguments: Hydra's overrides, as they would follow `--multirun`.

    Attributes:
        selecting_words: The words of the command that make the application read the sweep's file.
        arguments: The overrides that are the application's.
        config: The composed config, which collects the errors and the warnings.
        sweeper: Its `hydra.sweeper`, resolved and without nulls.
    """

    def __init__(self, sweep: Path, program: Path, arguments: list[Override]) -> None:
        self.application = find_application(program, sweep)
        self._file = sweep
        self.composition, self.selecting_words = _composed(self.application, sweep, arguments)
        for argument in arguments:
            if not argument.is_sweep_override() and not self.composition.is_group(argument.key_or_group):
                self._set_from_command_line(argument)
        self.arguments = [argument for argument in arguments if not argument.key_or_group.startswith("hydra.sweeper")]
        self.config = self.composition.document
        self.sweeper = self._resolved_sweeper()

    def has_key(self, key: str) -> bool:
        """Returns whether the application has a key or a group in any trial, as far as its files show."""
        return self.composition.is_group(key) or any(look_up(config, key) is not MISSING for config in self.configs)

    @cached_property
    def configs(self) -> list[Any]:
        """The config with each option that the sweep gives a group, and with each value that it adds."""
        overrides = list(self.arguments)
        params = self.sweeper.get("params")
        for key, written in params.items() if isinstance(params, dict) else ():
            with suppress(ValueError):  # translating it reports the error
                overrides.append(parsed_parameter(key, written))
        compositions = [_composed(self.application, self._file, self.arguments)[0]]
        added = Composition(self.composition.folder, {})
        for override in overrides:
            if self.composition.is_group(override.key_or_group):
                for option in self._values_of(override):
                    chosen = parse(f"{override.get_key_element()}={hydra_text(option)}")
                    compositions.append(_composed(self.application, self._file, [*self.arguments, chosen])[0])
            elif override.is_add() or override.is_force_add():
                for value in self._values_of(override) or [None]:
                    added.set(tuple(override.key_or_group.split(".")), value, COMMAND_LINE)
        return [composition.document.data for composition in (*compositions, added)]

    def _values_of(self, override: Override) -> list[Any]:
        """Returns the values that an override lists."""
        if not override.is_sweep_override():
            return [override.value()]
        with suppress(ValueError):  # translating it reports the error
            return list(translate_sweep(override, self.application.folder, is_grid=False).get("choice", []))
        return []

    @contextmanager
    def errors_at(self, path: KeyPath) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.config.fault(path, str(error))

    def block(self, key: str) -> dict[Any, Any]:
        block = self.sweeper.get(key, {})
        if isinstance(block, dict):
            return block
        self.config.fault((*SWEEPER, key), f"expected a mapping, got {block!r:.80}. Write one `key: value` on a line.")
        return {}

    def _set_from_command_line(self, argument: Override) -> None:
        key = argument.key_or_group
        in_params = key.startswith("hydra.sweeper.params.")  # whose keys have dots of their own
        path = tuple(key.split(".", 3 if in_params else -1))
        if not argument.is_delete():
            self.composition.set(path, argument.value(), COMMAND_LINE)
        elif isinstance(parent := look_up(self.composition.document.data, ".".join(path[:-1])), dict):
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
