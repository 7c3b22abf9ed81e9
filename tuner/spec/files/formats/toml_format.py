"""Reads TOML."""

from __future__ import annotations

import tomllib

from tuner.errors import Fault, InputError, Place
from tuner.spec.files.document import Document
from tuner.spec.files.formats.plain_data import document_of, too_deep


def read_toml(text: str, source: str) -> Document:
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
