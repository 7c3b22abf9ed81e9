"""Merges the files of a Hydra config, with the line of every key.

Hydra's own `compose` cannot do this outside the application: it needs every plugin that the config names, and the
structured configs that the application's code registers. Here, whatever is not a file is passed over.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import Place
from tuner.record.values import KeyPath
from tuner.spec.files.document import Document
from tuner.spec.files.reader import read_file, read_text

GLOBAL = "_global_"
SELF = "_self_"
SWEEPER_GROUP = "hydra/sweeper"
LAUNCHER_GROUP = "hydra/launcher"
SAMPLER_GROUP = "hydra/sweeper/sampler"
_PACKAGE_HEADER = re.compile(r"\s*#\s*@package[ \t]+(\S+)")  # to Hydra, not even a comment may come before it


class Default(NamedTuple):
    """An entry of a defaults list.

    Attributes:
        group: The config group's path from the config folder, or None if the entry names a file.
        option: The group's option or options, or the file's path from the config folder.
        package: What follows its `@`.
        is_override: Whether it only changes the option of another entry.
    """

    group: str | None
    option: Any
    package: str = ""
    is_override: bool = False

    @property
    def key(self) -> str:
        """The key that sets its option on a command line."""
        return f"{self.group}@{self.package}".removesuffix("@")


def package_header(file: Path) -> str | None:
    """Returns what follows `# @package` at the top of a file."""
    match = _PACKAGE_HEADER.match(read_text(file))
    return match[1] if match else None


def defaults_in(data: dict[str, Any], group: str = "") -> Iterator[Default]:
    """Yields the entries of the defaults list of a file in this group. `_self_` is last unless it is listed."""
    entries = data["defaults"] if isinstance(data.get("defaults"), list) else []
    for entry in entries if SELF in entries else [*entries, SELF]:
        written, option = next(iter(entry.items()), (None, None)) if isinstance(entry, dict) else (entry, None)
        keyword, _, name = str(written).rpartition(" ")
        name, _, package = name.partition("@")
        path = posixpath.join("/", group, name).lstrip("/")
        if isinstance(entry, dict):
            # Hydra 1.0 had no keyword for changing the groups that Hydra itself lists.
            yield Default(path, option, package, "override" in keyword or path.startswith("hydra/"))
        else:
            yield Default(None, SELF if name == SELF else path, package)


def _within(parent: KeyPath, package: str) -> KeyPath:
    path = (*parent, *filter(None, re.split(r"[./]", package.replace("_here_", ""))))
    return path[path.index(GLOBAL) + 1 :] if GLOBAL in path else path


class Composition:
    """A config whose files have been merged.

    Args:
        folder: The config folder.
        choices: The options that the command line gives to config groups.

    Attributes:
        folder: The config folder.
        document: The merged config.
        choices: The option of each group that has been overridden, on the command line or in a file.
        groups: The groups that the defaults lists have.
        files: The files that have been merged.
    """

    def __init__(self, folder: Path, choices: dict[str, Any]) -> None:
        self.folder = folder
        self.document = Document({}, {(): Place(str(folder))})
        self.choices = dict(choices)
        self.groups: set[str] = set()
        self.files: set[Path] = set()

    def add(self, file: Path, appended: Sequence[Default] = ()) -> None:
        """Merges a primary config and all that it lists, and then the entries of `+group=option`."""
        appended = [entry for entry in appended if self.is_group(str(entry.group))]  # the rest are values
        # The last override of a group wins, so the lists are read backwards.
        for package, source in reversed(list(self._sources(file, "", (), [], appended))):
            content = {key: value for key, value in source.data.items() if key != "defaults"}
            self.set(package, content, source.place(()))
            self.document.places |= {(*package, *path): place for path, place in source.places.items()}

    def is_group(self, name: str) -> bool:
        """Returns whether a key of the command line names a config group."""
        return name in self.groups or os.path.isdir(self.folder / name)

    def set(self, path: KeyPath, value: Any, place: Place) -> None:
        """Merges one value into the config."""
        self.document.places[path] = place
        for key in reversed(path):
            value = {key: value}
        self.document.data = _merged(self.document.data, value)

    def _sources(
        self, file: Path, group: str, package: KeyPath, parents: list[Path], appended: Sequence[Default] = ()
    ) -> Iterator[tuple[KeyPath, Document]]:
        """Yields a file and those that it lists, each with the path at which it is merged. The last comes first."""
        source = read_file(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
        if file in parents or not isinstance(source.data, dict):
            return
        self.files.add(file)
        defaults = [*defaults_in(source.data, group), *appended]
        if not parents:  # Hydra's own config comes first, and the project may have options for its groups
            defaults[:0] = [Default(SWEEPER_GROUP, None), Default(SAMPLER_GROUP, None)]
        self.choices = {entry.key: entry.option for entry in defaults if entry.is_override} | self.choices
        for entry in reversed(defaults):
            if entry.option == SELF:
                yield package, source
            elif not entry.is_override:
                for listed in self._files_of(entry):
                    its_group = posixpath.dirname(listed.relative_to(self.folder).as_posix())
                    its_package = _within(package, entry.package or its_group.removeprefix(group))
                    if not entry.package and (header := package_header(listed)):
                        its_package = _within((), header.replace("_group_", its_group))
                    yield from self._sources(listed, its_group, its_package, [*parents, file])

    def _files_of(self, entry: Default) -> Iterator[Path]:
        options = entry.option
        if entry.group is not None:
            self.groups.add(entry.key)
            options = self.choices.get(entry.key, options)
        for option in reversed(options) if isinstance(options, list) else [options]:
            file = self.folder / (entry.group or "") / f"{str(option).removesuffix('.yaml').lstrip('/')}.yaml"
            if file.is_file():
                yield file


def _merged(old: Any, new: Any) -> Any:
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}
