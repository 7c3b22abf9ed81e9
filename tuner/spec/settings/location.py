"""Reads `name` and `storage`, which say where a run is kept."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from tuner.core.files import DICT
from tuner.spec.files.document import Document
from tuner.spec.files.reader import resolve_path
from tuner.storage.uris import is_uri, without_secrets

MAX_NAME_BYTES = 200


def default_name(file: Path) -> str:
    """Returns the name of a run whose file gives none: the file's stem, or else its folder's name."""
    if file.stem in ("search", DICT):
        return Path(os.path.abspath(file)).parent.name
    return file.stem


def parse_name(document: Document, default: str) -> str:
    """Returns the run's name, and reports one that cannot name a folder."""
    name = document.data.get("name")
    if name is None:
        name = default
    elif type(name) in (int, float):
        name = str(name)

    if not isinstance(name, str) or name.strip() in ("", ".", "..") or re.search(r"[/\\\x00-\x1f]", name):
        document.fault(("name",), f"{name!r} cannot name a folder. Use text without slashes, like `name: first-try`.")
        return str(name)
    encoded = name.encode(sys.getfilesystemencoding(), "ignore")
    if len(encoded) > MAX_NAME_BYTES:
        document.fault(("name",), f"this is too long to name a folder. Keep it within {MAX_NAME_BYTES} bytes.")
    elif os.fsdecode(encoded) != name and name != default:
        document.fault(("name",), "this locale cannot write it as a folder's name. Use ASCII, or set PYTHONUTF8=1.")
    return name


def parse_storage(document: Document, folder: Path, name: str) -> str:
    """Returns the absolute folder or the URI that holds the run."""
    written = document.data.get("storage") or "runs"
    if not isinstance(written, str) or "\0" in written:
        document.fault(("storage",), f"expected a folder or a URI, got {without_secrets(repr(written))}.")
        return ""
    if not is_uri(written):
        return os.path.abspath(resolve_path(folder, written))
    if re.search(r"[?#%]", name):
        document.fault(("name",), "a name cannot hold ?, # or % when the storage is a URI. Remove them.")
    return written
