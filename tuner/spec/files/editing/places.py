"""Finds the key of a user's file that stands for a key of a run's config."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.record.text import first_few
from tuner.record.values import KeyPath, dotted, walk
from tuner.spec.files.editing.config_file import ConfigFile
from tuner.spec.files.references import MISSING, look_up


def _plain(name: str) -> str:
    """Returns a key without what only a command line spells: Hydra's `+` and `/`, and the hyphens of an option."""
    return name.lstrip("+").replace("/", ".").replace("-", "_")


def _groups_in_defaults(data: dict[str, Any]) -> Iterator[tuple[str, KeyPath]]:
    """Yields each group that a Hydra config chooses an option of, with the path of that choice."""
    for path, _ in walk(data.get("defaults"), ("defaults",)):
        if len(path) == 3 and isinstance(path[1], int):
            yield re.sub(r"^((override|optional) +)*/?", "", str(path[2])), path


def _has_group(folder: Path, group: str) -> bool:
    """Returns whether the `defaults` of a Hydra config in this folder choose from a group."""
    entry = re.compile(rf"^defaults:(?s:.*?)[-{{] *((override|optional) +)*/?{re.escape(group)}:", re.MULTILINE)
    with suppress(OSError):
        return any(entry.search(file.read_text(errors="replace")) for file in folder.glob("*.yaml"))
    return False


class Places:
    """The places of one file. It holds a whole config, one of Hydra's groups, or a search with its `base`.

    Args:
        config: The file.
        tuned: The values to place, by their dotted paths in the run's config.
        run_config: The whole config of their trial.

    Example:
        >>> Places(ConfigFile(Path("conf/optimizer/adam.yaml")), {"optimizer.lr": 0.1}, {}).find("optimizer.lr")
        ('lr',)
    """

    def __init__(self, config: ConfigFile, tuned: dict[str, Any], run_config: dict[str, Any]) -> None:
        self._config = config
        self._tuned = tuned
        self._run_config = run_config
        self._paths = {dotted(path): path for path, _ in walk(config.data)}
        self._group = self._find_group()
        header = re.search(r"^# *@package +(?!_group_)(?:_global_\.?)?(\S*)", config.original, re.MULTILINE)
        self._package = header[1] if header else self._group  # where in the run's config the file's keys lie

    def _find_group(self) -> str:
        """Returns the group that the file is an option of, as `optimizer` for `conf/optimizer/adam.yaml`, or ""."""
        file = self._config.file.resolve()
        for root in file.parents[1:]:
            folders = file.parent.relative_to(root).parts
            start = f"{dotted(folders)}."
            inner = [name.removeprefix(start) for name in self._tuned.keys() - self._paths if name.startswith(start)]
            if self._paths.keys() & inner or _has_group(root, "/".join(folders)):
                return dotted(folders)
        return ""

    def _by_config_name(self) -> dict[str, KeyPath]:
        """Returns the file's keys by the names that they have in a run's config."""
        data = self._config.data
        if isinstance(data.get("base"), dict) and data.keys() & {"space", "runs"}:
            paths = self._paths.items()
            return {name.removeprefix("base."): path for name, path in paths if name.startswith(("base.", "loop."))}
        start = f"{self._package}." if self._package else ""
        return {start + name: path for name, path in self._paths.items()}

    def find(self, name: str) -> KeyPath:
        """Returns the place of a tuned key.

        Raises:
            ValueError: With the reason, if the file has none.
        """
        for group, option in self._tuned.items():
            is_this_group = _plain(group) == _plain(self._group) and name.startswith(f"{self._group}.")
            if is_this_group and isinstance(option, str) and option.removesuffix(".yaml") != self._config.file.stem:
                raise ValueError(f"it was tuned for {group}={option}, and this file is another option")
        start = f"{self._package}." if self._package else ""
        for group, path in _groups_in_defaults(self._config.data):
            if _plain(start + group) == _plain(name) and not isinstance(self._tuned[name], dict):
                return path
        paths = self._by_config_name()
        if name in paths:
            return paths[name]
        unclaimed = [other for other in paths if look_up(self._run_config, other) is MISSING]
        respelt = [other for other in unclaimed if _plain(other) == _plain(name)]
        if len(respelt) == 1:
            return paths[respelt[0]]
        raise ValueError(self._why_missing(name))

    def _why_missing(self, name: str) -> str:
        word = _plain(name).rpartition(".")[2]
        reason = "the file has no such key"
        if self._package and not name.startswith(f"{self._package}."):
            reason = f"the file holds only keys under {self._package}"
        if candidates := [other for other in self._paths if _plain(other).rpartition(".")[2] == word]:
            return f"{reason}, and its {first_few(candidates)} may mean something else"
        if "defaults" in self._paths:
            return f"{reason}, and its `defaults` may name the file that has it"
        return reason
