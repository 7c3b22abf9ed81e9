"""Reads a config file with the parser that its suffix names."""

from __future__ import annotations

import json
import os
import tomllib
from pathlib import Path

from tuner.errors import Fault, InputError, Place, suggest
from tuner.spec.files.document import Document
from tuner.spec.files.formats.json_format import read_json
from tuner.spec.files.formats.plain_data import document_of, too_deep
from tuner.spec.files.formats.yaml_format import read_yaml

MAX_FILE_BYTES = 20_000_000


def resolve_path(folder: Path, written: str) -> Path:
    """Returns the path that a file in `folder` means by `written`, which may start with `~`."""
    return Path(os.path.normpath(folder / os.path.expanduser(written)))


def missing_file_fix(file: Path) -> str:
    """Returns advice for a file that does not exist: the nearest name in its folder, if there is one."""
    if file.parent.is_dir():
        siblings = [path.name for path in file.parent.glob(f"*{file.suffix}")]
        if siblings:
            return suggest(file.name, siblings)
    return "Check the path."


def read_text(file: Path) -> str:
    """Returns a file's text. Raises InputError if it is too large or is not Unicode."""
    with file.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        message = f"the file passes the limit of {MAX_FILE_BYTES // 10**6} MB. Remove what the search does not need."
        raise InputError(Fault(Place(str(file)), "", message))
    try:
        return data.decode(json.detect_encoding(data))  # UTF-16 too, which PowerShell's `>` writes
    except UnicodeDecodeError as error:
        place = Place(str(file), data[: error.start].count(b"\n") + 1)
        raise InputError(Fault(place, "", "this is not UTF-8 or UTF-16 text. Save the file as UTF-8.")) from None


def _read_toml(text: str, source: str) -> Document:
    """Parses TOML text. Dates and times become text, as they do in YAML.

    Raises:
        InputError: If the text cannot be parsed, or passes a limit.
    """
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise too_deep(source) from None
    except ValueError as error:
        fix = 'Write `key = value`, with quotes around text and around keys such as "allocate|lr".'
        raise InputError(Fault(Place(source), "", f"not valid TOML: {error}. {fix}")) from None
    return document_of(data, source)


_READERS = {".json": read_json, ".jsonc": read_json, ".toml": _read_toml}


def parse_text(text: str, file: Path) -> Document:
    """Parses a file's text in the format that its suffix names."""
    return _READERS.get(file.suffix.lower(), read_yaml)(text, str(file))


def read_file(file: Path) -> Document:
    """Reads a YAML, JSON or TOML file. A file with any other suffix is read as YAML.

    Raises:
        OSError: If the file cannot be opened, since only the caller knows which key named it.
        InputError: If it cannot be parsed, or passes a limit.
    """
    return parse_text(read_text(file), file)
