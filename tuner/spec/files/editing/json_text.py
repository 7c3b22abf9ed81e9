"""Sets a value in JSON text, which may have comments and trailing commas."""

from __future__ import annotations

import json
import re
from itertools import count
from typing import Any

from tuner.record.values import KeyPath
from tuner.spec.files.formats.json_format import without_extensions

_BETWEEN_VALUES = re.compile(r"[\s,:]*")


def _next_value(strict: str, offset: int) -> tuple[Any, int, int]:
    """Returns the key or the value that comes next, with its start and its end."""
    gap = _BETWEEN_VALUES.match(strict, offset)
    assert gap
    value, end = json.JSONDecoder().raw_decode(strict, gap.end())
    return value, gap.end(), end


def _span(strict: str, path: KeyPath) -> tuple[int, int]:
    _, start, end = _next_value(strict, 0)
    for key in path:
        is_mapping = strict[start] == "{"
        end = start + 1
        for name in count():
            if is_mapping:
                name, _, end = _next_value(strict, end)
            _, start, end = _next_value(strict, end)
            if name == key:
                break
    return start, end


def set_value(text: str, data: Any, path: KeyPath, value: Any, newline: str) -> str:
    """Returns the text with this value at a path that it has. A list or an object over several lines stays so.

    Raises:
        ValueError: If JSON cannot hold the value, or a comment would be lost.
    """
    strict = without_extensions(text)
    start, end = _span(strict, path)
    if text[start:end].count("/") != strict[start:end].count("/"):
        raise ValueError("the comments inside its present value would be lost")
    indents = re.findall(r"\n([ \t]*)", text[start:end])
    step = indents[0].removeprefix(indents[-1]) if indents else None
    spelt = json.dumps(value, indent=step, ensure_ascii=False, allow_nan=False)
    if indents:
        spelt = spelt.replace("\n", newline + indents[-1])
    return text[:start] + spelt + text[end:]
