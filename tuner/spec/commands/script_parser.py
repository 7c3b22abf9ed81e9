"""Learns from a script's source how it parses its arguments, and spells values as that parser expects them.

This is the spelling that `tuner check` shows and that a command starts with. The hooks in the command's Python correct
it by the real parser, but they cannot reach every script: one that is started with a `PYTHONPATH` of its own, for one.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.spec.commands.override_syntax import dotlist_text, hydra_text
from tuner.spec.commands.scripts import parsed
from tuner.spec.files.scalars import parse_scalar

HYDRA = "hydra"
DOTLIST = "dotlist"  # OmegaConf's `from_cli`, which reads each value as YAML
PYTHON = "python"
_STRUCTURED_TEXT = re.compile(r"\[.*\]|\{.*\}|'.*'|\".*\"")
_OTHER_READER = re.compile(
    r"argv\b|_cli\b|(import|from) .*\b(absl|click|docopt|fire|hydra|sacred|typer|tyro)\b|\bFLAGS\b"
)


@dataclass(frozen=True)
class Option:
    """An option that a script declares with argparse's `add_argument`.

    Attributes:
        flag: Its name, such as `--batch-size`.
        action: Its action, such as `store_true`.
        type: The name of its type, or "" if it has none.
        takes_list: Whether each item is an argument of its own.
        defaults_to_none: Whether leaving it out gives None.
    """

    flag: str
    action: str = "store"
    type: str = ""
    takes_list: bool = False
    defaults_to_none: bool = False

    def arguments(self, value: Any) -> list[str] | None:
        """Returns the arguments that give the option a value, or None if Python's own spelling is the best there is."""
        if value is None and self.defaults_to_none and self.type in ("", "str", "int", "float", "bool", "Path"):
            return []
        if isinstance(value, bool):
            return self._boolean_arguments(value)
        if isinstance(value, list | tuple) and self.action == "append":
            return [f"{self.flag}={item}" for item in value]
        if isinstance(value, list | tuple) and self.takes_list:
            return [self.flag, *map(str, value)]
        if self.type == "int" and isinstance(value, float) and value.is_integer():
            return [f"{self.flag}={int(value)}"]
        if str(value).startswith("-"):  # as an argument of its own, argparse would take -1e-05 for an option
            return [f"{self.flag}={value}"]
        return None

    def _boolean_arguments(self, value: bool) -> list[str]:
        if self.action in ("store_true", "store_false"):
            return [self.flag] if value == (self.action == "store_true") else []
        if self.action == "BooleanOptionalAction":
            return [self.flag if value else f"--no-{self.flag.removeprefix('--')}"]
        if self.type == "bool" and not value:
            return [f"{self.flag}="]  # bool("False") is true
        if self.type == "int":
            return [f"{self.flag}={int(value)}"]
        return [f"{self.flag}={value}"]


@dataclass(frozen=True)
class ScriptParser:
    """What is known of how a script reads its arguments.

    Attributes:
        overrides: How it reads `key=value`: HYDRA, DOTLIST or PYTHON, or None if its source is out of sight.
        options: Its argparse options, by each key that stands for one.
        is_sweep: Whether the values come from a W&B sweep, where a list is often written as text.
    """

    overrides: str | None = None
    options: dict[str, Option] = field(default_factory=dict)
    is_sweep: bool = False

    def override_text(self, value: Any, syntax: str | None = None) -> str:
        """Returns a value as it stands after `key=`, in this syntax or else in the script's own."""
        syntax = syntax or self.overrides or HYDRA
        if syntax == PYTHON or (self.is_sweep and _is_written_as_text(value)):
            return str(value)
        return dotlist_text(value) if syntax == DOTLIST else hydra_text(value)


def _is_written_as_text(value: Any) -> bool:
    """Returns whether text spells another kind of value, which it becomes when W&B's agent passes it on."""
    if not isinstance(value, str) or not value:
        return False
    return _STRUCTURED_TEXT.fullmatch(value) is not None or not isinstance(parse_scalar(value), str)


def _last_name(node: ast.expr | None) -> str:
    """Returns `store_true` for that text, and `Path` for `pathlib.Path`."""
    if node is None:
        return ""
    return ast.unparse(node).strip("'").rpartition(".")[2]


def _declared(call: ast.Call) -> Iterator[tuple[str, Option]]:
    """Yields the option that a call of `add_argument` declares, under each of its keys."""
    names = [node.value for node in call.args if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    flags = [name for name in names if name.startswith("--")]
    if not flags or None in keywords:
        return
    action = _last_name(keywords.get("action")) or "store"
    if action not in ("store", "store_true", "store_false", "append", "BooleanOptionalAction"):
        return
    has_no_default = _last_name(keywords.get("default")) in ("", "None") and "required" not in keywords
    if isinstance(default := keywords.get("default"), ast.Constant) and default.value is not None:
        has_no_default = False
    facts: dict[str, Any] = {
        "type": _last_name(keywords.get("type")),
        "takes_list": _last_name(keywords.get("nargs")) not in ("", "?"),
        "defaults_to_none": has_no_default and action not in ("store_true", "store_false"),
    }
    destination = _last_name(keywords.get("dest")) or flags[0].removeprefix("--").replace("-", "_")
    yield destination, Option(flags[0], action, **facts)
    for flag in flags:
        key = flag.removeprefix("--")
        if key.replace("-", "_") != destination and action == "store_false":
            yield key, Option(flag, "store_true")  # `no-amp: true` asks for the flag, whatever that stores
        else:
            yield key, Option(flag, action, **facts)


def _options(sources: Sequence[Path]) -> dict[str, Option]:
    """Returns the options by key. The script's own come before those of the modules that it imports."""
    options: dict[str, Option] = {}
    for source in sources:
        if b"add_argument" not in source.read_bytes():
            continue
        declared: dict[str, Option] = {}
        for node in _outside_main_block(parsed(source), is_script=source == sources[0]):
            if isinstance(node, ast.Call) and _last_name(node.func) == "add_argument":
                for key, option in _declared(node):
                    if key not in declared or option.flag == f"--{key}":
                        declared[key] = option
        options = declared | options
    return options


def _outside_main_block(module: ast.AST, *, is_script: bool) -> Iterator[ast.AST]:
    """Yields a module's nodes, without its `if __name__ == "__main__"` block unless it is the script."""
    for statement in ast.iter_child_nodes(module):
        is_main_block = isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
        if is_script or not is_main_block:
            yield from ast.walk(statement)


def _override_syntax(sources: Sequence[Path]) -> str | None:
    if not sources:
        return None
    text = "\n".join(source.read_text(errors="replace") for source in sources)
    if re.search(r"hydra\.main|hydra_(runner|main)|from hydra import .*\b(main|compose)\b", text):
        return HYDRA
    if re.search(r"from_cli|from_dotlist|merge_with_(cli|dotlist)", text):
        return DOTLIST
    return HYDRA if re.search(r"hydra|omegaconf", text, re.IGNORECASE) else PYTHON


def may_drop_options(sources: Sequence[Path]) -> bool:
    """Returns whether a script calls `parse_known_args`, and shows no other way to read its command line."""
    lines = [line for source in sources for line in source.read_text(errors="replace").splitlines()]
    others = [line for line in lines if "parse_known_args" not in line]
    return len(others) < len(lines) and not any(map(_OTHER_READER.search, others))


def observe_parser(sources: Sequence[Path], keys: set[str], *, is_sweep: bool) -> ScriptParser:
    """Returns what a script's Python files show of its parser, with the options that these keys stand for."""
    options = {key: option for key, option in _options(sources).items() if key in keys}
    return ScriptParser(_override_syntax(sources), options, is_sweep)
