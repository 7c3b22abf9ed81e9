"""A user's YAML, JSON or TOML file, with changes that are each read back before they count."""

from __future__ import annotations

import difflib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.errors import InputError
from tuner.record.values import Change, KeyPath, children, dotted, fingerprint, with_changes
from tuner.secrets.placeholders import Secrets
from tuner.secrets.rules import Syntax
from tuner.spec.files.editing import json_text, toml_text, yaml_text
from tuner.spec.files.reader import missing_file_fix, parse_text, read_text

_SETTERS = {".json": json_text.set_value, ".jsonc": json_text.set_value, ".toml": toml_text.set_value}
_ENCODINGS = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


def _without_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_tuples(item) for key, item in value.items()}
    return [_without_tuples(item) for item in value] if isinstance(value, list | tuple) else value


def _differences(old: Any, new: Any, path: KeyPath = ()) -> Iterator[Change]:
    """Yields the smallest changes that turn `old` into `new`. A container whose keys differ comes after its items."""
    if fingerprint(old) == fingerprint(new):
        return
    old_items, new_items = dict(children(old)), dict(children(new))
    is_same_kind = bool(old_items) and type(old) is type(new)
    if is_same_kind:
        for key in filter(new_items.__contains__, old_items):
            yield from _differences(old_items[key], new_items[key], (*path, key))
    if not is_same_kind or old_items.keys() != new_items.keys():
        yield path, new


class ConfigFile:
    """Holds a file's text until `save` writes it.

    Args:
        file: A file that exists. Its suffix names its format, as for a base.

    Attributes:
        original: The text as it was read.
        data: What the text holds now.

    Raises:
        InputError: If it cannot be read, or holds no mapping.

    Example:
        >>> config = ConfigFile(Path("base.yaml"))
        >>> config.change({("optimizer", "lr"): 0.003})
        >>> config.save()
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        if file.suffix.lower() == ".py":
            raise InputError(f"{file}: only YAML, JSON and TOML can be edited. `tuner best` shows the values to copy.")
        try:
            self.original = self._text = read_text(file)
            self._content = file.read_bytes()
        except OSError as error:
            fix = "Name a config in it." if file.is_dir() else missing_file_fix(file)
            raise InputError(f"{file}: cannot be read: {error.strerror}. {fix}") from None
        self.data = self._parsed(self._text)
        if not isinstance(self.data, dict):
            raise InputError(f"{file}: this holds no mapping, like `lr: 0.001`. Name a YAML, JSON or TOML config.")
        line_break = re.search(r"\r\n|\r|\n", self._text)
        self._newline = line_break[0] if line_break else "\n"

    def _parsed(self, text: str) -> Any:
        return _without_tuples(parse_text(text, self.file).data)

    def change(self, values: dict[KeyPath, Any]) -> list[KeyPath]:
        """Sets all of these values at paths that the file has, or none of them.

        Every other key keeps its value. So where a YAML anchor changes, an alias of it that is not to change is
        replaced by the value that it had.

        Returns:
            The paths of those aliases.

        Raises:
            ValueError: If one of them cannot be written. Its arguments are the path and the reason.
        """
        set_value = _SETTERS.get(self.file.suffix.lower(), yaml_text.set_value)
        goal = with_changes(self.data, _without_tuples(values).items())
        text, data = self._text, self.data
        seen = {fingerprint(data)}
        edited = []
        while step := next(_differences(data, goal), None):
            path, value = step
            try:
                text = set_value(text, data, path, value, self._newline)
                data = self._parsed(text)
            except InputError:
                pass  # the data stays as it was, which is reported next
            except ValueError as error:
                raise ValueError(path, str(error)) from None
            if fingerprint(data) in seen:
                raise ValueError(path, f"{dotted(path)} is written in a form that cannot be edited safely")
            seen.add(fingerprint(data))
            edited.append(path)
        self._text, self.data = text, data
        return [path for path in edited if not any(path[: len(given)] == given for given in values)]

    @property
    def has_changed(self) -> bool:
        return self._text != self.original

    def diff(self) -> list[str]:
        """Returns the changes as a unified diff, with a placeholder for each secret in the lines around them."""
        secrets = Secrets()
        secrets.take(self.data, "base")
        texts = (secrets.take_from_file(text, self.file.name, Syntax.CONFIG) for text in (self.original, self._text))
        before, after = (text.splitlines() for text in texts)
        return list(difflib.unified_diff(before, after, str(self.file), str(self.file), lineterm=""))

    def save(self) -> None:
        """Replaces the file in one step, in its own encoding and with its own permissions. A link stays a link."""
        encoding = next(name for name in _ENCODINGS if self._content.endswith(self.original.encode(name)))
        byte_order_mark = self._content.removesuffix(self.original.encode(encoding))
        target = self.file.resolve()
        try:
            with target.open("r+b") as present:  # which fails for a read-only file, as renaming would not
                status = os.fstat(present.fileno())
                if present.read() != self._content:
                    raise InputError(f"{self.file}: this file has just changed, so it was left alone. Try again.")
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".tuner-") as folder:
                part = Path(folder, target.name)
                with part.open("wb") as stream:
                    stream.write(byte_order_mark + self._text.encode(encoding))
                    stream.flush()
                    os.fsync(stream.fileno())
                with suppress(PermissionError):
                    os.chown(part, status.st_uid, status.st_gid)
                shutil.copymode(target, part)
                part.replace(target)
        except OSError as error:
            raise InputError(f"{self.file}: cannot be written: {error.strerror}. Apply the values to a copy.") from None
