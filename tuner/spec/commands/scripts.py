"""Finds the script that a command starts, and the Python files that it is made of."""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from tuner.record.code.file_kinds import MAX_FILE_BYTES, is_code

_LAUNCHER = re.compile(r"(?:.*/)?(?:python[\d.]*|bash|sh|env)|\$\{(?:interpreter|env)\}|-u|[A-Za-z_]\w*=.*")
_SCRIPT = re.compile(r"[^$=]+\.(?:py|sh)")
_STARTED_BY_SHELL = re.compile(r"-m +[\w.]+|[\w./-]+\.(?:py|sh)\b")


def script_of(words: Sequence[str]) -> str | None:
    """Returns the file in the likes of `python train.py` or `./train.sh`."""
    for word in words:
        if not _LAUNCHER.fullmatch(word):
            if _SCRIPT.fullmatch(word) and ("/" in word or word != words[0]):
                return word
            break
    return None


def _module_files(name: str, folder: Path) -> list[Path]:
    """Returns the files under a folder that importing a module runs, with the module's own last."""
    files = []
    for part in filter(None, name.split(".")):
        folder = folder / part
        files += [folder / "__init__.py", folder.with_name(f"{part}.py")]
    return [file for file in files if os.path.isfile(file)]


def entry_file(words: Sequence[str], folder: Path) -> Path | None:
    """Returns the first script or module, in any language, that a command would find if it ran in this folder."""
    for before, word in pairwise(["", *words]):
        if before == "-m" and re.fullmatch(r"[\w.]+", word):
            module = folder.joinpath(*word.split("."))
            for file in (module / "__main__.py", Path(f"{module}.py"), folder / "src" / f"{word.replace('.', '/')}.py"):
                if os.path.isfile(file):
                    return file
        file = Path(os.path.normpath(folder / word))
        is_a_path = "/" in word or before != ""  # a bare program is looked up on PATH
        if not is_a_path or not os.path.isfile(file) or not os.access(file, os.R_OK) or _LAUNCHER.fullmatch(word):
            continue
        is_program_or_first_argument = before in ("", words[0]) and not file.name.startswith(".")
        if is_code(file) or is_program_or_first_argument:
            return file
    return None


def parsed(file: Path) -> ast.AST:
    """Returns a Python file's syntax tree, which is empty if this version of Python cannot read it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _imported_by(file: Path, folders: list[Path]) -> Iterator[Path]:
    for node in ast.walk(parsed(file)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        level = getattr(node, "level", 0)
        for folder in file.parents[level - 1 : level] if level else folders:
            for name in names:
                yield from _module_files(name, folder)


def _started_by(script: Path, root: Path) -> Iterator[Path]:
    for started in _STARTED_BY_SHELL.findall(script.read_text(errors="replace")):
        for folder in (root, script.parent):
            if file := entry_file(["python", *started.removeprefix("/").split()], folder):
                yield file


def python_sources(entry: Path, root: Path) -> list[Path]:
    """Returns the Python files that a script imports from its project, or that a shell script starts, with itself."""
    found = [entry]
    folders = [root, root / "src"]
    for file in found:
        if file.stat().st_size > MAX_FILE_BYTES or not os.access(file, os.R_OK):
            continue
        if file.suffix == ".py":
            further = _imported_by(file, list(dict.fromkeys([file.parent, entry.parent, *folders])))
        else:
            further = _started_by(file, root)
        found += [path for path in dict.fromkeys(further) if path not in found]
    return [file for file in found if file.suffix == ".py" and os.access(file, os.R_OK)]
