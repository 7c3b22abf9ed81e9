"""Builds the base config from files, mappings and earlier runs, merged in order."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from tuner.errors import Fault, InputError, TunerError
from tuner.record.values import KeyPath
from tuner.spec.files.document import Document
from tuner.spec.files.formats.python_format import read_python
from tuner.spec.files.inheritance import inheritance_warnings
from tuner.spec.files.reader import missing_file_fix, read_file, resolve_path
from tuner.storage.uris import is_uri

_PYTHON_FILE = re.compile(r"(?P<file>.*\.py)(?::(?P<name>\w+))?", re.IGNORECASE)


def _merged(earlier: Any, later: Any) -> Any:
    """Merges mappings key by key. Any other value is replaced whole."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}


class _PartReader:
    """Reads the parts of one `base`. Each method returns None for a part that it has reported as unreadable."""

    def __init__(self, document: Document, folder: Path) -> None:
        self._document = document
        self._folder = folder
        self._files_read: set[Path] = set()

    def read(self, part: Any, path: KeyPath) -> dict[str, Any] | None:
        if isinstance(part, dict):
            for inner, message in inheritance_warnings(part, self._folder, self._files_read):
                self._document.warn((*path, *inner), message)
            return part
        if not isinstance(part, str):
            self._document.fault(path, f"expected a file, a mapping, or a list of them; got {part!r}.")
            return None
        if is_uri(part):
            return self._read_winner(part, path)
        if (location := resolve_path(self._folder, part)).is_dir():
            return self._read_winner(location, path)
        return self._read_file(part, path)

    def _read_winner(self, location: str | Path, path: KeyPath) -> dict[str, Any] | None:
        from tuner.record.run import Run  # here, since most search files name no run

        try:
            run = Run(location)
            config = run.state.config(run.winner())
            self._document.base_runs.append(run)
            return config
        except OSError as error:
            self._document.fault(path, f"cannot read this run: {error.strerror}. Check the path.")
        except TunerError as error:
            self._document.fault(path, str(error))
        return None

    def _read_file(self, written: str, path: KeyPath) -> dict[str, Any] | None:
        try:
            if python := _PYTHON_FILE.fullmatch(written):
                file = resolve_path(self._folder, python["file"])
                part = read_python(file, python["name"], self._folder)
            else:
                file = resolve_path(self._folder, written)
                part = read_file(file)
        except OSError as error:
            self._document.fault(path, f"cannot read {file}: {error.strerror}. {missing_file_fix(file)}")
            return None
        except InputError as error:
            self._document.faults += [fault for fault in error.faults if isinstance(fault, Fault)]
            return None

        if part.data is None:
            part.data = {}
        if not isinstance(part.data, dict):
            fix = "Write it as YAML, JSON or TOML, or load another format in a Python base (.py)."
            part.fault((), f"a base must be a mapping, like `lr: 0.001`. {fix}")
            self._document.include_problems_of(part)
            return None
        for inner, message in inheritance_warnings(part.data, file.parent, self._files_read):
            part.warn(inner, message)
        self._files_read.add(file.resolve())
        self._document.include_problems_of(part)
        self._document.places |= {("base", *inner): place for inner, place in part.places.items() if inner}
        return part.data


def read_base(document: Document, folder: Path) -> dict[str, Any] | None:
    """Returns the base config that a search file describes, or None if some part of it cannot be read.

    Args:
        document: The search file. Errors and warnings are added to it.
        folder: The folder that its paths are relative to.
    """
    written = document.data.get("base")
    if written is None:
        return {}
    reader = _PartReader(document, folder)
    if not isinstance(written, list):
        return reader.read(written, ("base",))

    parts = [reader.read(part, ("base", index)) for index, part in enumerate(written)]
    if None in parts:
        return None
    base: dict[str, Any] = {}
    for part in parts:
        base = _merged(base, part)
    return base
