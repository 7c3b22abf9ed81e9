"""Spells values for `key=value` arguments, as Hydra's override grammar and OmegaConf's dotlist read them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import yaml

_PLAIN = re.compile(r"([A-Za-z_/]|\.\.?/)(:?[\w./+@-])*", re.ASCII)
_KEYWORDS = ("null", "true", "false", "inf", "nan", "yes", "no", "on", "off")  # of either parser, in any case


def _is_plain(text: str) -> bool:
    return _PLAIN.fullmatch(text) is not None and text.lower() not in _KEYWORDS


def _text_of(value: Any, scalar: Callable[[Any], str], key: Callable[[Any], str]) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(_text_of(item, scalar, key) for item in value)}]"
    if isinstance(value, dict):
        items = [f"{key(name)}: {_text_of(item, scalar, key)}" for name, item in value.items()]
        return f"{{{', '.join(items)}}}"
    return scalar(value)


def _hydra_scalar(value: Any) -> str:
    if value is None:
        return "null"
    if not isinstance(value, str) or _is_plain(value):
        return str(value)
    # Within quotes, backslashes are special only before a quote.
    escaped = re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), value)
    return f"'{escaped}'"


def _hydra_key(key: Any) -> str:
    """Keys cannot be quoted, so their special characters are escaped."""
    if not isinstance(key, str):
        return _hydra_scalar(key)
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", key)


def hydra_text(value: Any) -> str:
    """Returns a value in the grammar of Hydra's overrides.

    Example:
        >>> hydra_text({"schedule": None, "tags": ["a,b", "7"]})
        "{schedule: null, tags: ['a,b','7']}"
    """
    return _text_of(value, _hydra_scalar, _hydra_key)


def _yaml_scalar(value: Any) -> str:
    if isinstance(value, str) and not _is_plain(value):
        return yaml.safe_dump(value, default_style='"', width=math.inf, allow_unicode=True).rstrip("\n")
    if isinstance(value, float) and not math.isfinite(value):
        return re.sub("inf|nan", r".\g<0>", str(value))
    return "null" if value is None else str(value)


def dotlist_text(value: Any) -> str:
    """Returns a value as OmegaConf reads it from a dotlist, which is as YAML."""
    return _text_of(value, _yaml_scalar, _yaml_scalar)
