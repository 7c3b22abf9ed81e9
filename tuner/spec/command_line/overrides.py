"""Parses `KEY=VALUE` arguments from the command line, and applies them to a search file."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from tuner.errors import Fault, InputError, Place, suggest
from tuner.record.values import KeyPath, children, copied, replaced
from tuner.secrets.placeholders import Secrets
from tuner.spec.files.document import Document
from tuner.spec.files.formats.yaml_format import read_yaml
from tuner.spec.files.references import MISSING, step_into
from tuner.spec.space.dimensions import ALLOCATE
from tuner.storage.uris import is_uri, without_secrets

COMMAND_LINE = Place("command line")
NAMING_CODE = ("task", "optuna", "search.sampler", "search.pruner", "search.sampler.class", "search.pruner.class")
_TEXT_KEYS = ("name", "storage")  # their values are not YAML, so that `name=007` keeps its zeros

# A dotted path in the search file, and either a plain value or the Document that one was parsed into.
Override = tuple[str, Any]


def _parse_override(text: str) -> Override:
    key, equals, written = text.partition("=")
    if not equals or not all(key.split(".")) or is_uri(key):
        raise InputError(Fault(COMMAND_LINE, without_secrets(text), "expected KEY=VALUE, like search.trials=60."))
    if key in _TEXT_KEYS:
        return key, written
    return key, read_yaml(written, f"{COMMAND_LINE} ({key})")


def parse_overrides(texts: Iterable[str]) -> list[Override]:
    """Parses arguments such as `search.trials=60`, whose values are YAML.

    Raises:
        InputError: With a fault for each argument that cannot be parsed.
    """
    overrides = []
    faults: list[Fault | str] = []
    for text in texts:
        try:
            overrides.append(_parse_override(text))
        except InputError as error:
            faults += error.faults
    if faults:
        raise InputError(*faults)
    return overrides


def _with_absolute_paths(key: str, value: Any) -> Any:
    """Makes a path absolute, since on the command line it is relative to the working directory and not to the file."""
    if key in ("base", "search.learn_from") and isinstance(value, list):
        return [_with_absolute_paths(key, item) for item in value]
    if not isinstance(value, str) or is_uri(value):
        return value
    if key in ("base", "storage", "search.learn_from") or (key in NAMING_CODE and ".py:" in value):
        return os.path.abspath(os.path.expanduser(value))
    return value


def _new_key(parts: list[str]) -> tuple[str, list[str]]:
    """Returns the key to add for the first of `parts`, and the parts left. An `allocate|` key keeps its dots."""
    if parts[0].startswith(ALLOCATE):
        return ".".join(parts), []
    return parts[0], parts[1:]


def _make_path(document: Document, key: str) -> KeyPath | None:
    """Returns the path that a dotted key names, and adds the mappings that lead to it. None means a recorded error."""
    node = document.data
    parts = key.split(".")
    path: KeyPath = ()
    while parts:
        step, rest = step_into(node, parts)
        if step is MISSING:
            # A key of the base has to exist, since nothing else would catch a typing mistake there.
            if path[:1] == ("base",) or isinstance(node, list):
                fix = suggest(parts[0], (str(name) for name, _ in children(node)))
                document.faults.append(Fault(COMMAND_LINE, key, f"there is no {parts[0]!r} to set. {fix}"))
                return None
            if not isinstance(node, dict):  # `plateau: true`, or an empty block
                document.data = replaced(document.data, path, {})
            step, rest = _new_key(parts)
            document.places[(*path, step)] = COMMAND_LINE
            node = None
        else:
            node = node[step]
        path = (*path, step)
        parts = rest
    return path


def apply_override(document: Document, key: str, value: Any) -> None:
    """Sets one value in a search file, and marks it as coming from the command line. Errors go to the document."""
    if isinstance(value, Document):
        document.include_problems_of(value)
        value = value.data
    path = _make_path(document, key)
    if path is None:
        return
    document.data = replaced(document.data, path, _with_absolute_paths(key, value))
    document.places = {known: place for known, place in document.places.items() if known[: len(path)] != path}
    document.places[path] = COMMAND_LINE


def recordable(overrides: Iterable[Override], secrets: Secrets) -> dict[str, Any]:
    """Returns the overrides as a run records them: with absolute paths, placeholders, and no variables."""
    recorded = {}
    for key, value in overrides:
        if isinstance(value, Document):
            value = value.data
        if key == "storage":
            value = without_secrets(value)
        if not key.startswith(("environment", "x-")):
            value = secrets.take(copied(_with_absolute_paths(key, value)), key)
            recorded[key] = secrets.take_copies(value, key) if key not in _TEXT_KEYS else value
    return recorded
