"""Loads a whole search file, and reports all of its errors together."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuner.core.capabilities import Capabilities
from tuner.core.files import DICT
from tuner.errors import Fault, InputError, suggest
from tuner.record.text import printable
from tuner.secrets.placeholders import Secrets, activate
from tuner.secrets.redaction import redact
from tuner.spec.command_line.overrides import Override, recordable
from tuner.spec.commands.command import Command, check_macros, parse_command
from tuner.spec.commands.unpassed import with_passing
from tuner.spec.files.document import MAX_WARNINGS, Document
from tuner.spec.files.reader import resolve_path
from tuner.spec.importers.earlier_results import EarlierSearch, read_earlier
from tuner.spec.loading.merging import merged_document
from tuner.spec.loading.secret_values import take_secrets
from tuner.spec.settings.blocks import Settings
from tuner.spec.settings.checks import check_against_loop, parse_loop, parse_settings
from tuner.spec.settings.location import default_name, parse_name, parse_storage
from tuner.spec.space.configs import Candidate, Configs
from tuner.spec.space.constraints import parse_constraints
from tuner.spec.space.dimensions import parse_space
from tuner.spec.space.dry_run import dry_run
from tuner.spec.space.grid import check_grid_is_finite
from tuner.spec.space.injection import InjectionTarget, TargetIndex
from tuner.spec.space.lint import lint
from tuner.spec.space.runs import RunEntry, parse_runs
from tuner.spec.task_source import TaskSource, parse_task
from tuner.storage.uris import joined, without_secrets

logger = logging.getLogger(__name__)

# The other keys are in Settings.
OWN_KEYS = ("name", "task", "command", "base", "space", "constraints", "runs", "loop", "storage")


@dataclass(frozen=True)
class SearchFile:
    """A valid search file, with its bases and overrides worked in.

    Attributes:
        file: The path that it was loaded from.
        document: Its data as written, with the place of each key.
        name: The run's name.
        task: Where the code to train is, or the command that trains.
        settings: The blocks that have fixed keys.
        configs: Builds a trial's config from a point of the space.
        runs: The configs listed under `runs`.
        storage: The absolute folder or the URI that holds runs.
        targets: The injection targets of the keys in `space` and in `runs`.
        earlier: The results that `search.learn_from` names.
        overrides: What the command line changed, so that a command that resumes the run can repeat it.
        secrets: The values of the placeholders in its configs and its command.
    """

    file: Path
    document: Document
    name: str
    task: TaskSource | Command
    settings: Settings
    configs: Configs
    runs: list[Candidate]
    storage: str
    targets: list[InjectionTarget]
    earlier: list[EarlierSearch]
    overrides: dict[str, Any] = field(default_factory=dict)
    secrets: Secrets = field(default_factory=Secrets)

    @property
    def folder(self) -> Path:
        """The absolute folder that the file's paths are relative to."""
        return Path(os.path.abspath(self.file.parent))

    @property
    def files(self) -> set[Path]:
        """The files that it was read from: itself and its bases."""
        return {Path(place.file) for place in set(self.document.places.values()) if os.path.isfile(place.file)}

    @property
    def location(self) -> str:
        """The run's folder or URI."""
        return joined(self.storage, self.name)

    @property
    def packages(self) -> list[Path]:
        """The absolute paths of `environment.packages`."""
        return [resolve_path(self.folder, package) for package in self.settings.environment.packages]

    @property
    def capabilities(self) -> Capabilities:
        """What the search may ask of its trials."""
        return self.task.capabilities

    @property
    def task_object(self) -> Any:
        """The class or function that a dict gave as its `task`, or None."""
        if isinstance(self.task, TaskSource):
            return self.task.definition
        return None

    def error(self, message: str, *path: str) -> InputError:
        """Returns an error that names the file and line of a key, for a problem that is found after loading."""
        return InputError(Fault(self.document.place(path), ".".join(path), message))


def _check_top_level_keys(document: Document) -> None:
    known = [*OWN_KEYS, *Settings.model_fields]
    for key in document.data:
        if key in known or str(key).startswith("x-"):
            continue
        if "|" in str(key):
            document.fault((key,), "unknown key. Move it under `space`.")
        else:
            document.fault((key,), f"unknown key. {suggest(str(key), known)}")


def _all_targets(configs: Configs, entries: list[RunEntry]) -> list[InjectionTarget]:
    targets = dict(configs.targets)
    for entry in entries:
        for assignment in entry.assignments:
            targets[assignment.target.key] = assignment.target
    return list(targets.values())


def _parse(document: Document, file: Path, *, open_task: bool) -> SearchFile | None:
    """Returns the search file, or None if it has errors. Every part is checked, even after an error in another."""
    folder = file.parent
    _check_top_level_keys(document)
    name = parse_name(document, default_name(file))
    storage = parse_storage(document, folder, name)
    task: TaskSource | Command | None
    if document.data.get("command") is None:
        task = parse_task(document, folder, open_it=open_task)
    else:
        task = parse_command(document, folder, open_it=open_task)
    settings = parse_settings(document, folder)
    if settings and open_task:
        for path, message in settings.tracking.missing_packages():
            document.fault(("tracking", *path), message)
    method = settings.search.method if settings else None
    loop = parse_loop(document, task.capabilities if task else None)
    if task and settings and loop is not None:
        check_against_loop(document, task.capabilities, settings, loop)

    base = document.data["base"]
    index = None if base is None else TargetIndex(base)
    faults_before_space = len(document.faults)
    space = parse_space(document, index)
    is_space_valid = len(document.faults) == faults_before_space
    if method == "grid":
        check_grid_is_finite(document, space)
    constraints = parse_constraints(document)
    entries = parse_runs(document, index)
    lint(document, space, entries)
    if base is None or loop is None:
        return None

    configs = Configs(base, loop, space, list(constraints.values()))
    targets = _all_targets(configs, entries)
    if isinstance(task, Command) and is_space_valid:
        check_macros(document, task, configs, targets)
    if not is_space_valid:
        constraints = {}  # they may name the entries that were left out, so checking them would mislead
    runs = dry_run(document, configs, constraints, entries, method)
    earlier = []
    if settings and is_space_valid:
        earlier = read_earlier(document, folder, configs, settings)
    if document.faults or not task or not settings:
        return None
    if isinstance(task, Command):
        task = with_passing(document, task, configs, targets, runs, joined(storage, name))
        if document.faults:
            return None
    return SearchFile(file, document, name, task, settings, configs, runs, storage, targets, earlier)


def _in_file_order(faults: list[Fault]) -> list[Fault]:
    return sorted(dict.fromkeys(faults), key=lambda fault: (fault.place.file, fault.place.line or 0))


def _log_warning(text: str) -> None:
    logger.warning(printable(redact(text)))


def load_search(
    file: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Iterable[Override] = (),
    *,
    open_task: bool = True,
    warn: Callable[[str], None] = _log_warning,
) -> SearchFile:
    """Reads and validates a search file. This needs neither Ray nor torch, and does not import the task.

    Args:
        file: A YAML, JSON or TOML file, which may also be a W&B sweep file. Or a dict with the same keys, whose
            paths are relative to the working directory.
        overrides: Pairs of a dotted path in the file and the value to set there.
        open_task: Whether to check that the task's file defines the task.
        warn: Called with each warning. By default, they are logged.

    Raises:
        InputError: With every error in the file.

    Example:
        >>> spec = load_search("search_spaces/digits/search.yaml", [("search.trials", 5)])
        >>> spec.settings.search.trials
        5
    """
    overrides = list(overrides)
    document = merged_document(file if isinstance(file, Mapping) else Path(file), overrides)
    file = Path(DICT if isinstance(file, Mapping) else file)
    secrets = take_secrets(document)
    spec = _parse(document, file, open_task=open_task)

    warnings = _in_file_order(document.warnings)
    for warning in warnings[:MAX_WARNINGS]:
        warn(str(warning))
    if len(warnings) > MAX_WARNINGS:
        warn("More warnings are not shown.")
    if spec is None:
        raise InputError(*_in_file_order(document.faults))
    activate(secrets, without_secrets(spec.location))
    return replace(spec, overrides=recordable(overrides, secrets), secrets=secrets)
