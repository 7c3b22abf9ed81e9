"""Reads a config that is a Python file, by running it."""

from __future__ import annotations

import dataclasses
import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from tuner.errors import Fault, InputError, Place, suggest
from tuner.spec.files.document import Document
from tuner.spec.files.formats.plain_data import document_of, plain_data

_LANGUAGE_MODULES = ("__future__", "typing", "logging")


@contextmanager
def _as_a_script(file: Path, folder: Path) -> Iterator[None]:
    """Sets this process up as if `file` were started in `folder` with no arguments, and undoes that afterwards."""
    argv = sys.argv
    import_path = sys.path
    dont_write_bytecode = sys.dont_write_bytecode
    modules = set(sys.modules)
    own_folders = [file.parent, folder]

    sys.argv = [str(file)]
    sys.path = [*map(str, own_folders), *import_path]
    sys.dont_write_bytecode = True
    try:
        # Standard output is kept free for `--json`.
        with chdir(folder), redirect_stdout(sys.stderr):
            yield
    finally:
        # The project's own modules are forgotten, so that reading the config again sees edits to them.
        for name in set(sys.modules) - modules:
            if _is_imported_from(name, own_folders):
                del sys.modules[name]
        sys.argv = argv
        sys.path = import_path
        sys.dont_write_bytecode = dont_write_bytecode


def _is_imported_from(module_name: str, folders: list[Path]) -> bool:
    package = module_name.partition(".")[0]
    return any((folder / package).is_dir() or (folder / f"{package}.py").is_file() for folder in folders)


def _is_setting(name: str, value: Any) -> bool:
    """Returns whether a variable is part of the config, rather than private, imported or code."""
    if name.startswith("_"):
        return name.lower() == "_base_"  # kept, so that the user is told that it is not followed
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    return not is_code and value is not os.environ and type(value).__module__ not in _LANGUAGE_MODULES


def _all_variables(variables: Mapping[str, Any], source: str) -> Document:
    """Returns a config with a key for each of a module's variables."""
    settings = {}
    warnings = []
    for name, value in variables.items():
        if not _is_setting(name, value):
            continue
        try:
            settings[name] = plain_data(value, source, (name,))
        except InputError as error:
            (fault,) = error.faults
            assert isinstance(fault, Fault)
            message = f"{fault.message} For now, {name} is left out of the config."
            warnings.append(dataclasses.replace(fault, message=message))

    file_name = os.path.basename(source)
    if not settings:
        message = f"this Python file sets no plain variables. Name the dict or function to use, like {file_name}:NAME."
        raise InputError(*warnings, Fault(Place(source), "", message))
    document = document_of(settings, source)
    document.warnings += warnings
    name, *other_names = settings
    if not other_names and isinstance(settings[name], dict):
        message = f"the whole config lies under this one key. To use the dict itself, write {file_name}:{name}."
        document.warn((name,), message)
    return document


def _one_variable(variables: Mapping[str, Any], name: str, source: str) -> Document:
    """Returns the config that a variable holds, or that a function or class gives."""
    if name not in variables:
        public = [variable for variable in variables if not variable.startswith("_")]
        raise InputError(Fault(Place(source), "", f"this Python file defines no {name!r}. {suggest(name, public)}"))
    value = variables[name]
    if inspect.isfunction(value) or inspect.isclass(value):
        made = value()
        if inspect.isclass(value) and not hasattr(made, "model_dump"):
            made = {key: item for key, item in _attributes(made).items() if _is_setting(key, item)}
        value = made
    document = document_of(value, source)
    if not isinstance(document.data, dict):
        message = f"expected a dict, or a function that returns one; got {value!r:.60}. Name another variable."
        raise InputError(Fault(Place(source), name, message))
    return document


def _attributes(instance: Any) -> dict[str, Any]:
    return {name: getattr(instance, name) for name in dir(instance) if not name.startswith("_")}


def _exception_fault(error: BaseException, file: Path, source: str) -> Fault:
    """Describes an exception, at the last line of `file` that it passed through."""
    line = None
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename == str(file):
            line = frame.lineno
    if isinstance(error, SyntaxError) and error.filename == str(file):
        return Fault(Place(source, error.lineno), "", f"not valid Python: {error.msg}. Fix that line.")
    message = f"running this Python file raised {type(error).__name__}: {error}. Fix it, or install what it needs."
    return Fault(Place(source, line), "", message)


def read_python(file: Path, name: str | None, folder: Path) -> Document:
    """Runs a Python file, and returns the config that it defines.

    Args:
        file: The file. Its `if __name__ == "__main__"` block does not run.
        name: A dict in the file, or a function or class that gives one. If None, its variables are the config.
        folder: The working directory while it runs.

    Raises:
        OSError: If the file cannot be opened.
        InputError: If running it fails, or it gives no config.
    """
    source = str(file)
    file = file.absolute()
    file.open("rb").close()  # a missing config is the caller's to report, unlike a file that the config opens
    try:
        with _as_a_script(file, folder.absolute()):
            variables = runpy.run_path(str(file), run_name="__config__")
            if name is None:
                return _all_variables(variables, source)
            return _one_variable(variables, name, source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(_exception_fault(error, file, source)) from None
