"""Reads JSON, with or without comments."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from tuner.errors import Fault, InputError, Place
from tuner.spec.files.document import MAX_DEPTH, Document
from tuner.spec.files.formats.pasted_text import pasted_text_fix
from tuner.spec.files.formats.plain_data import document_of
from tuner.spec.files.formats.yaml_format import read_yaml
from tuner.spec.files.scalars import parse_scalar

# Strings and URIs are matched too, so that nothing inside one is taken for a comment. `/*.png` is a glob.
_STRING_OR_COMMENT = re.compile(
    r"""
    "(?:\\.|[^"\\\n])*+"? | '[^'\n]*+' | \#[^\n]* | \w://\S*
    | (?P<comment> //[^\n]* | /\*(?![./])(?s:.*?)(?:\*/|\Z) )
    """,
    re.VERBOSE,
)


def _blank_comment(match: re.Match[str]) -> str:
    """Replaces a comment with spaces, so that lines and columns keep their numbers."""
    if match["comment"]:
        return re.sub(r"[^\r\n]", " ", match[0])
    return match[0]


def _parse(text: str, source: str) -> Document:
    repeated_keys = []

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = {}
        for key, value in pairs:
            if key in made:
                repeated_keys.append(key)
            made[key] = value
        return made

    document = document_of(json.loads(text, object_pairs_hook=make_object, parse_int=parse_scalar), source)
    # Python's parser gives no line numbers. The YAML parser gives them for nearly all JSON.
    with suppress(InputError):
        located = read_yaml(text, source)
        document.places |= located.places
        document.faults += located.faults
    if repeated_keys and not document.faults:
        document.fault((), f"the key {repeated_keys[0]!r} is repeated. Keep one of the two.")
    return document


def _parse_loosely(text: str, source: str, error: json.JSONDecodeError) -> Document:
    """Reads invalid JSON as YAML, which allows trailing commas and single quotes, and warns about it.

    Files like this have always been accepted, so they may not become errors.
    """
    place = Place(source, error.lineno)
    problem = f"not valid JSON: {error.msg.removesuffix(' at')} (column {error.colno})."
    try:
        document = read_yaml(text, source)
    except InputError:
        fix = pasted_text_fix(text, error.lineno) or "Check the commas, brackets and quotes here."
        raise InputError(Fault(place, "", f"{problem} {fix}")) from None
    if not isinstance(document.data, dict | None):
        raise InputError(Fault(place, "", f'{problem} Write an object, like {{"lr": 0.001}}.'))
    document.warnings.append(Fault(place, "", f"{problem} It was read as YAML. Fix it, or rename it to .yaml."))
    return document


def read_json(text: str, source: str) -> Document:
    """Parses JSON text. Comments are skipped, with a warning unless `source` ends in `.jsonc`.

    Raises:
        InputError: If the text cannot be parsed, or passes a limit.
    """
    without_comments = _STRING_OR_COMMENT.sub(_blank_comment, text)
    try:
        document = _parse(without_comments, source)
    except json.JSONDecodeError as error:
        document = _parse_loosely(without_comments, source, error)
    except RecursionError:
        raise InputError(
            Fault(Place(source), "", f"nested past the limit of {MAX_DEPTH} levels. Flatten it.")
        ) from None

    if without_comments != text and not source.lower().endswith(".jsonc"):
        comment = next(match for match in _STRING_OR_COMMENT.finditer(text) if match["comment"])
        place = Place(source, text.count("\n", 0, comment.start()) + 1)
        message = "JSON has no comments, so this comment was skipped. Remove it, or rename the file to .jsonc."
        document.warnings.append(Fault(place, "", message))
    return document
