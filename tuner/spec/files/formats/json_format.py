"""Reads JSON, and the comments and trailing commas that editors allow in a `.jsonc` file."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from tuner.errors import Fault, InputError, Place
from tuner.spec.files.document import Document
from tuner.spec.files.formats.plain_data import document_of, too_deep
from tuner.spec.files.formats.yaml_format import read_yaml
from tuner.spec.files.scalars import parse_scalar

_COMMENT = r"//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
# Strings are matched too, so that nothing inside one is taken for a comment.
_STRING_OR_EXTENSION = re.compile(rf'"(?:\\.|[^"\\\n])*+"?|(?P<extension>{_COMMENT}|,(?=(?:\s|{_COMMENT})*+[]}}]))')


def _blanked(match: re.Match[str]) -> str:
    """Replaces a comment or a trailing comma with spaces, so that lines and columns keep their numbers."""
    return re.sub(r"[^\r\n]", " ", match[0]) if match["extension"] else match[0]


def without_extensions(text: str) -> str:
    """Returns the text as strict JSON, with every character in its place."""
    return _STRING_OR_EXTENSION.sub(_blanked, text)


def read_json(text: str, source: str) -> Document:
    """Parses JSON text. Comments and trailing commas are skipped, with a warning unless `source` ends in `.jsonc`.

    Raises:
        InputError: If the text cannot be parsed, or passes a limit.
    """

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = {}
        for key, value in pairs:
            if key in made:
                raise InputError(Fault(Place(source), key, "this key is repeated. Keep one of the two."))
            made[key] = value
        return made

    strict = without_extensions(text)
    try:
        document = document_of(json.loads(strict, object_pairs_hook=without_repeats, parse_int=parse_scalar), source)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg.removesuffix(' at')} (column {error.colno})."
        fix = "Check the commas, brackets and double quotes here. If the file is YAML, rename it to .yaml."
        raise InputError(Fault(Place(source, error.lineno), "", f"{problem} {fix}")) from None
    except RecursionError:
        raise too_deep(source) from None
    # Python's parser gives no line numbers. The YAML parser gives them for nearly all JSON.
    with suppress(InputError):
        document.places |= read_yaml(strict, source).places

    if strict != text and not source.lower().endswith(".jsonc"):
        first = next(match for match in _STRING_OR_EXTENSION.finditer(text) if match["extension"])
        message = "JSON has no comments or trailing commas, so this was skipped. Remove it, or use the suffix .jsonc."
        document.warnings.append(Fault(Place(source, text.count("\n", 0, first.start()) + 1), "", message))
    return document
