"""YAML that tuner's reader, and any other, reads back unchanged."""

from __future__ import annotations

from typing import Any

import yaml

from tuner.spec.reader import plain_value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    looks_like_text = isinstance(plain_value(text), str)
    style = None if looks_like_text and text.isprintable() else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


def _tuple(dumper: yaml.SafeDumper, items: tuple[Any, ...]) -> yaml.Node:
    return dumper.represent_sequence("tag:yaml.org,2002:python/tuple", items, flow_style=True)


_Dumper.add_representer(str, _text)
_Dumper.add_representer(tuple, _tuple)


def as_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
