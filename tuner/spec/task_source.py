"""Finds the task's class or function, and checks it without importing it."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tuner.core.capabilities import BUILT_IN_LOOP, OWN_LOOP, Capabilities
from tuner.core.files import IN_MEMORY
from tuner.errors import Fault, Place, suggest
from tuner.spec.files.document import Document
from tuner.spec.files.reader import missing_file_fix, resolve_path

OPTUNA = "optuna"  # the key that names an Optuna objective, in the place of `task`


@dataclass(frozen=True)
class TaskSource:
    """The location of a task.

    Attributes:
        root: The folder that a run copies.
        entry: A file relative to the root, or the dotted name of a module.
        class_name: The task's name in that file or module.
        is_function: Whether it is a plain function, and not a subclass of `Task`.
        definition: The class or function itself, if the search was given that.
    """

    root: Path
    entry: str
    class_name: str
    is_function: bool = False
    definition: Any = None

    @property
    def file(self) -> Path | None:
        """The task's file, or None if the task is named by its module."""
        if self.entry.endswith(".py"):
            return self.root / self.entry
        return None

    @property
    def capabilities(self) -> Capabilities:
        """What the search may ask of its trials."""
        return OWN_LOOP if self.is_function else BUILT_IN_LOOP

    def __str__(self) -> str:
        return f"{self.entry}:{self.class_name}"


def _module_file(module: str, folders: Sequence[Path]) -> Path | None:
    """Returns the source file of a module, which is looked for in these folders and then among installed packages."""
    places = [*map(str, folders), *sys.path]
    origin = None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, places)
        if spec is None:
            return None
        places = list(spec.submodule_search_locations or ())
        origin = spec.origin
    if origin and origin.endswith(".py"):
        return Path(origin)
    return None


def _imported_file(statement: ast.ImportFrom, importer: Path, folders: Sequence[Path]) -> Path | None:
    if statement.module is None:
        return None
    if statement.level:
        return _module_file(statement.module, importer.parents[statement.level - 1 : statement.level])
    return _module_file(statement.module, folders)


def _names_a_function(
    file: Path | None, name: str, folders: Sequence[Path], seen: tuple[Path, ...] = ()
) -> bool | None:
    """Returns True if the name comes from a `def`, False if it comes from a `class`, and None if that is unclear.

    Args:
        file: The module that has the name. If it imports the name, the import is followed.
        name: A name at its top level.
        folders: Where the user's modules are.
        seen: The modules whose imports have led here.
    """
    if file is None or file in seen:
        return None
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    for statement in reversed(statements):
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() if statement.name == name:
                return not isinstance(statement, ast.ClassDef)
            case ast.ImportFrom():
                for alias in statement.names:
                    if (alias.asname or alias.name) == name:
                        source = _imported_file(statement, file, folders)
                        return _names_a_function(source, alias.name, folders, (*seen, file))
    return None


def _defined_names(tree: ast.Module) -> set[str]:
    """Returns the names that a file defines, imports or assigns. A star import gives `*`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _check_runs_no_study(document: Document, file: Path, tree: ast.Module) -> None:
    """Reports a file that would run its own study as each worker imports it."""
    for statement in tree.body:
        match statement:
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="optimize"))):
                problem = "this would run on every worker that imports the file."
                fix = 'Move the study under `if __name__ == "__main__":`, or remove it.'
                document.faults.append(Fault(Place(str(file), statement.lineno), OPTUNA, f"{problem} {fix}"))


def _check_file(document: Document, key: str, file: Path, class_name: str) -> None:
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except OSError as error:
        document.fault((key,), f"cannot read {file}: {error.strerror}. {missing_file_fix(file)}")
        return
    except (SyntaxError, ValueError, RecursionError) as error:
        place = Place(str(file), getattr(error, "lineno", None))
        problem = getattr(error, "msg", error)
        document.faults.append(Fault(place, key, f"not valid Python: {problem}. Fix that line."))
        return
    if key == OPTUNA:
        _check_runs_no_study(document, file, tree)
        if _names_a_function(file, class_name, [file.parent]) is False:
            fix = f"Add `objective = {class_name}(...)` to the file, and write `optuna: {file.name}:objective`."
            document.fault((key,), f"{class_name} is a class, and an objective is an instance of it. {fix}")
    names = _defined_names(tree)
    if class_name not in names and "*" not in names:
        defined = [node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
        document.fault((key,), f"{file} defines no {class_name!r}. {suggest(class_name, defined)}")


def _is_well_formed(written: str) -> bool:
    """Returns whether text has the form `file.py:Class` or `package.module:Class`."""
    entry, _, class_name = written.rpartition(":")
    is_module = all(part.isidentifier() for part in entry.split("."))
    return class_name.isidentifier() and (entry.endswith(".py") or is_module)


def _is_function(document: Document, file: Path | None, name: str, folders: list[Path]) -> bool:
    """Returns whether the task is a function. A name such as `train = partial(...)` is one if it has no length."""
    is_function = _names_a_function(file, name, folders)
    if is_function is not None:
        return is_function
    loop = document.data.get("loop")
    return name.islower() and not (isinstance(loop, dict) and "length" in loop)


def name_of(task: Any) -> str:
    """Returns the name of a class or a function, also through `functools.partial`."""
    task = getattr(task, "func", task)
    return str(getattr(task, "__name__", type(task).__name__)).strip("<>")


def task_key(search: Mapping[str, Any]) -> str:
    """Returns the key under which a search names its class or function."""
    return "task" if search.get(OPTUNA) is None else OPTUNA


def parse_task(document: Document, folder: Path, *, open_it: bool) -> TaskSource | None:
    """Returns the location that a search file's `task` or `optuna` gives, or None if it gives none.

    Args:
        document: The search file. Errors are added to it.
        folder: The folder that its paths are relative to.
        open_it: Whether to check that the file exists, is valid Python and defines the task.
    """
    key = task_key(document.data)
    written = document.data.get(key)
    root = Path(os.path.abspath(folder))
    if callable(written):
        return TaskSource(root, IN_MEMORY, name_of(written), not isinstance(written, type), written)
    if not isinstance(written, str) or not _is_well_formed(written):
        problem = f"cannot read {written!r}"
        if written is None:
            problem = "this key is required"
        fix = "Write it like `task: task.py:MyTask`, `task: train.py:train` or `task: package.module:MyTask`."
        if key == OPTUNA:
            fix = "Write it like `optuna: train.py:objective` or `optuna: package.module:objective`."
        document.fault((key,), f"{problem}. {fix}")
        return None

    entry, _, class_name = written.rpartition(":")
    if not entry.endswith(".py"):
        is_function = open_it and _is_function(document, _module_file(entry, [root]), class_name, [root])
        return TaskSource(root, entry, class_name, is_function or key == OPTUNA)
    if open_it:
        _check_file(document, key, resolve_path(folder, entry), class_name)
    file = resolve_path(root, entry)
    if not file.is_relative_to(root):
        root = file.parent
    is_function = open_it and _is_function(document, file, class_name, [file.parent, root])
    return TaskSource(root, file.relative_to(root).as_posix(), class_name, is_function or key == OPTUNA)
