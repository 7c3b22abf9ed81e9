"""Reads a search file or a dict, and merges its bases and overrides into it. Nothing is checked yet."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuner.core.files import DICT
from tuner.errors import Fault, InputError, Place
from tuner.spec.command_line.overrides import Override, apply_override
from tuner.spec.commands.command import FROM_SWEEP
from tuner.spec.files.bases import read_base
from tuner.spec.files.document import Document
from tuner.spec.files.formats.plain_data import document_of
from tuner.spec.files.reader import missing_file_fix, read_file
from tuner.spec.importers.sweeps.translation import as_search_file, is_sweep
from tuner.spec.task_source import name_of, task_key


def read_document(file: Path) -> Document:
    """Reads a search file or a sweep file, without checking its keys."""
    place = Place(str(file))
    if file.suffix == ".py":
        raise InputError(Fault(place, "", "a search file is YAML, JSON or TOML, not Python. `tuner init` writes one."))
    try:
        document = read_file(file)
    except OSError as error:
        fix = missing_file_fix(file)
        if file.is_dir():
            fix = "Name the search file itself, also to resume a run."
        raise InputError(Fault(place, "", f"cannot be read: {error.strerror}. {fix}")) from None
    if not isinstance(document.data, dict):
        document.fault((), "a search file is a mapping with task, objective, loop and search. `tuner init` writes one.")
        raise InputError(*document.faults)
    return document


def _document_of_dict(search: Mapping[str, Any]) -> Document:
    """Returns the document for a dict. Its task, if that is an object, is the one value that is not plain data."""
    key = task_key(search)
    task = search.get(key)
    if not callable(task):
        return document_of(search, DICT)
    document = document_of({"name": name_of(task), **search, key: None}, DICT)
    document.data[key] = task
    return document


def _apply_base_and_overrides(document: Document, folder: Path, overrides: list[Override]) -> None:
    """Replaces `base` with the merged config, or with None if it cannot be read. Overrides inside it come last."""
    for key, value in overrides:
        if not key.startswith("base."):
            apply_override(document, key, value)
    document.data["base"] = read_base(document, folder)
    if document.data["base"] is None:
        return
    for key, value in overrides:
        if key.startswith("base."):
            apply_override(document, key, value)


def merged_document(search: Path | Mapping[str, Any], overrides: list[Override]) -> Document:
    """Returns the one document that a search stands for. A sweep file is translated."""
    if isinstance(search, Mapping):
        document, folder = _document_of_dict(search), Path()
    else:
        document, folder = read_document(search), search.parent
    if is_sweep(document.data):
        document, overrides = as_search_file(document, overrides)
        document.data[FROM_SWEEP] = True
    elif "hydra" in document.data and "objective" not in document.data:
        fix = f"For its sweep, run `tuner convert {document.place(()).file} --program SCRIPT --output search.yaml`."
        raise InputError(Fault(document.place(("hydra",)), "hydra", f"this is a config of Hydra's. {fix}"))
    _apply_base_and_overrides(document, folder, overrides)
    return document
