"""Finds a Hydra application's config without running it, and the arguments that make it use a sweep's file."""

from __future__ import annotations

import ast
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.errors import Fault, InputError
from tuner.record.values import KeyPath, dotted
from tuner.spec.commands.override_syntax import hydra_text
from tuner.spec.commands.scripts import parsed, python_sources
from tuner.spec.files.reader import read_file
from tuner.spec.importers.hydra_sweeps.composition import (
    GLOBAL,
    LAUNCHER_GROUP,
    SAMPLER_GROUP,
    SELF,
    SWEEPER_GROUP,
    Composition,
    Default,
    defaults_in,
    package_header,
)

# The keys under `hydra` that tuner takes over.
_MULTIRUN_KEYS = ("sweeper", "launcher", "mode", "run", "sweep")


@dataclass(frozen=True)
class Application:
    """What the source of an application says of its config.

    Attributes:
        home: The folder of the file that has `@hydra.main`.
        folder: Its config folder, if that is known.
        primary: Its primary config, if that is a file.
        has_config_store: Whether its code registers configs too.
    """

    home: Path
    folder: Path | None
    primary: Path | None
    has_config_store: bool


def _main_arguments(source: Path) -> dict[str | None, Any] | None:
    """Returns the arguments of a file's `@hydra.main` that are written out, or None if it has no such call."""
    for node in ast.walk(parsed(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("hydra.main", "hydra_main", "hydra_runner")):
            arguments: dict[str | None, ast.expr] = dict(zip(("config_path", "config_name"), node.args, strict=False))
            arguments |= {keyword.arg: keyword.value for keyword in node.keywords}
            return {name: value.value for name, value in arguments.items() if isinstance(value, ast.Constant)}
    return None


def find_application(program: Path, sweep: Path) -> Application:
    """Returns the application that a script starts. Both paths are absolute."""
    sources = python_sources(program, Path.cwd())
    calls = ((source, _main_arguments(source)) for source in sources)
    source, arguments = next(((file, found) for file, found in calls if found is not None), (program, {}))
    name = f"{str(arguments.get('config_name', 'config')).removesuffix('.yaml')}.yaml"
    if arguments.get("config_path"):
        folder: Path | None = (source.parent / arguments["config_path"]).resolve()
    else:  # the code works the path out, or leaves it to Hydra
        folder = next((folder for folder in (*sweep.parents, source.parent) if (folder / name).is_file()), None)
    primary = folder / name if folder and (folder / name).is_file() else None
    return Application(source.parent, folder, primary, any(b"ConfigStore" in file.read_bytes() for file in sources))


def _as_overrides(value: Any, path: KeyPath = ()) -> list[str]:
    """Returns the arguments that set all of a file's values, but those for a multirun."""
    if path == ("defaults",) or (len(path) == 2 and path[0] == "hydra" and path[1] in _MULTIRUN_KEYS):
        return []
    if isinstance(value, dict) and (value or not path):
        return [word for key, item in value.items() for word in _as_overrides(item, (*path, key))]
    return [f"++{dotted(path)}={hydra_text(value)}"]


def _without_plugins(choices: dict[str, Any]) -> list[str]:
    """Returns the arguments with which a config composes though its sweeper and its launcher are not installed."""
    options = {group: "[]" for group in (LAUNCHER_GROUP, SWEEPER_GROUP) if group in choices}
    if SAMPLER_GROUP in choices:  # Hydra refuses to override a group that nothing lists, so this takes stand-ins
        options |= dict.fromkeys((SWEEPER_GROUP, SAMPLER_GROUP), "stand_in")
    return [f"{group}={option}" for group, option in options.items()]


def compose(
    application: Application, sweep: Path, choices: dict[str, Any], appended: list[Default]
) -> tuple[Composition, list[str]]:
    """Returns the config of a sweep, and the arguments with which the application composes it for a single run.

    Args:
        application: The application.
        sweep: The absolute path of the sweep's file.
        choices: The command line's `group=option`.
        appended: Its `+group=option`.
    """
    folder, primary = application.folder or sweep.parent, application.primary

    def composed(folder: Path, file: Path | None, *further: Default) -> Composition:
        composition = Composition(folder, choices)
        if file:
            composition.add(file, [*further, *appended])
        return composition

    source = read_file(sweep)
    data = source.data
    defaults = [entry for entry in defaults_in(data) if entry.option != SELF]
    is_inside = application.folder is not None and sweep.is_relative_to(folder)
    is_whole = any(not entry.is_override for entry in defaults) and not package_header(sweep)
    words = []
    if sweep == primary:
        composition = composed(folder, sweep)
    elif is_inside and primary and sweep.parent != folder and sweep.suffix == ".yaml":  # an option of a config group
        if "hydra" in data and package_header(sweep) != GLOBAL:
            problem = "Hydra puts this under the name of the file's group, where it has no effect."
            fix = f"Make `# @package {GLOBAL}` the file's first line."
            raise InputError(Fault(source.place(("hydra",)), "hydra", f"{problem} {fix}"))
        selected = Default(sweep.parent.relative_to(folder).as_posix(), sweep.stem)
        choices = choices | {selected.key: selected.option}
        composition = composed(folder, primary)
        words = [f"{selected.key}={hydra_text(selected.option)}"]
        if sweep not in composition.files:
            composition = composed(folder, primary, selected)
            words = [f"+{words[0]}"]
        if selected.key == SWEEPER_GROUP:
            words = []
    elif is_whole or (is_inside and sweep.parent == folder and _as_overrides(data) and not package_header(sweep)):
        composition = composed(sweep.parent, sweep)  # another primary config
        words = [f"--config-name={sweep.stem}"]
        if sweep.parent != application.folder:
            words.append(f"--config-path={os.path.relpath(sweep.parent, application.home)}")
    else:  # a file that Hydra would not find, and that only adds to the application's config
        for entry in defaults:
            if entry.group and entry.option and not entry.group.startswith((SWEEPER_GROUP, LAUNCHER_GROUP)):
                words.append(f"{'' if entry.is_override else '+'}{entry.key}={hydra_text(entry.option)}")
        composition = composed(folder, primary)
        words += [*_as_overrides(data), *_without_plugins(composition.choices)]
        composition.choices = dict(choices)
        composition.add(sweep)
        return composition, words
    return composition, [*words, *_without_plugins(composition.choices)]
