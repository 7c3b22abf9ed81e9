"""Reads TOML."""

from __future__ import annotations

import re
import tomllib

from tuner.errors import Fault, InputError, Place
from tuner.spec.files.document import MAX_DEPTH, Document
from tuner.spec.files.formats.pasted_text import pasted_text_fix
from tuner.spec.files.formats.plain_data import document_of


def read_toml(text: str, source: str) -> Document:
    """Parses TOML text. Dates and times become text, as they do in YAML.

    Raises:
        InputError: If the text cannot be parsed, or passes a limit.
    """
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise InputError(
            Fault(Place(source), "", f"nested past the limit of {MAX_DEPTH} levels. Flatten it.")
        ) from None
    except ValueError as error:
        place = Place(source)
        fix = 'Write `key = value`, with quotes around text and around keys such as "allocate|lr".'
        if position := re.search(r"at line (\d+)", str(error)):
            place = Place(source, int(position[1]))
            fix = pasted_text_fix(text, int(position[1])) or fix
        raise InputError(Fault(place, "", f"not valid TOML: {error}. {fix}")) from None
    return document_of(data, source)
