"""Which of a project's files are code, programs or configs."""

from __future__ import annotations

import re
from pathlib import Path

MAX_FILE_BYTES = 10_000_000  # above which a file counts as data, and is not copied
_CODE_SUFFIX = re.compile(
    r"\.(pyx?|(ba|z|k)?sh|r|jl|lua|m|p[lm]|rb|php|[cm]?[jt]s|go|rs|java|kts?|scala|clj|cs|swift|hs|ml|exs?|nim|zig"
    r"|[ch](pp|xx)?|cc|cuh?|f(9[05])?|awk|sql|stan|mojo|tcl|smk|nf|mk)",
    re.IGNORECASE,
)
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")


def is_program(file: Path) -> bool:
    """Returns whether the file starts as a script or a binary does that the system can run."""
    with file.open("rb") as stream:
        return stream.read(4).startswith((b"#!", b"\x7fELF"))


def is_code(file: Path) -> bool:
    """Returns whether the file is source code in any language, or a program."""
    if file.suffix:
        return _CODE_SUFFIX.fullmatch(file.suffix) is not None
    return file.name == "Makefile" or is_program(file)


def is_config(file: Path) -> bool:
    """Returns whether the file has a format that holds settings. JSON holds results and data as often."""
    return file.suffix in _CONFIG_SUFFIXES
