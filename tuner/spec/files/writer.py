"""Writes YAML that tuner's reader, and any other, reads back unchanged."""

from __future__ import annotations

import math
from typing import Any

import yaml

from tuner.spec.files.formats.yaml_format import TAG, TUPLE_TAG
from tuner.spec.files.scalars import parse_scalar
from tuner.spec.files.spelling import text_fix


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Quotes text that would be read back as something else, or with a warning."""
    if isinstance(parse_scalar(text), str) and text.isprintable() and not text_fix(text):
        return dumper.represent_scalar(TAG + "str", text)
    return dumper.represent_scalar(TAG + "str", text, style='"')


def _represent_tuple(dumper: yaml.SafeDumper, items: tuple[Any, ...]) -> yaml.Node:
    return dumper.represent_sequence(TUPLE_TAG, items, flow_style=True)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(tuple, _represent_tuple)


def as_yaml(value: Any, *, compact: bool = False) -> str:
    """Returns plain data as YAML, with its keys in order and without aliases.

    With `compact`, each innermost list or mapping takes one line.
    """
    flow_style = None if compact else False
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=flow_style)


def as_flow_yaml(value: Any) -> str:
    """Returns plain data as one line of YAML, such as `{int: [1, 5]}`."""
    options = {"default_flow_style": True, "width": math.inf, "sort_keys": False, "allow_unicode": True}
    in_a_list: str = yaml.dump([value], Dumper=_Dumper, **options)  # type: ignore[call-overload]
    return in_a_list.strip()[1:-1]  # a scalar alone would be followed by the mark that ends a document
