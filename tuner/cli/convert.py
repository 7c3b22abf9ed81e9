"""`tuner convert`: the search file that a W&B or a Hydra sweep stands for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuner.api import load
from tuner.core.files import DICT
from tuner.errors import Fault, InputError
from tuner.record.text import printable
from tuner.spec.files.document import Document
from tuner.spec.files.reader import missing_file_fix
from tuner.spec.files.writer import as_yaml
from tuner.spec.importers.sweeps.translation import is_sweep
from tuner.spec.loading.merging import read_document
from tuner.spec.search_file import OWN_KEYS, SearchFile
from tuner.spec.settings.blocks import Settings
from tuner.views.terminal.streams import warn

# An override of any other key is Hydra's, as is one that the application has. A converted file never has a `task`.
_SEARCH_KEYS = {*OWN_KEYS, *Settings.model_fields} - {"task", "optuna", "command", "base"}


def converted(sweep: Path, overrides: Sequence[str], program: Path | None, output: Path | None) -> str:
    """Returns the text of a search file that runs the same search. For W&B, it resumes the sweep file's own run."""
    document = read_document(sweep)
    if is_sweep(document.data) and "hydra" not in document.data:
        spec = load(sweep, overrides, program=program)
        data = {"name": spec.name, **_data_of(spec)}
    elif program:
        data = _from_hydra(document, sweep, overrides, program, output.parent if output else Path())
    else:
        raise InputError(
            f"{sweep}: this is not a W&B sweep file, which has `parameters` and no `task` or `space`. "
            "For a Hydra sweep, name the application's script, as in --program train.py."
        )
    return as_yaml(data, compact=True)


def _data_of(spec: SearchFile) -> dict[str, Any]:
    data = dict(spec.secrets.fill(spec.document.data))
    for key, default in (("base", {}), ("loop", {"length": None})):  # loading has filled these in
        if data.get(key) == default:
            del data[key]
    return data


def _from_hydra(
    document: Document, sweep: Path, overrides: Sequence[str], program: Path, folder: Path
) -> dict[str, Any]:
    """Returns the checked data of a search file that is to lie in `folder`."""
    if document.faults:
        raise InputError(*document.faults)
    if not find_spec("hydra"):
        raise InputError(f"{sweep}: reading this takes Hydra's own parser. Run `pip install hydra-core`.")
    from tuner.spec.importers.hydra_sweeps.application import find_application
    from tuner.spec.importers.hydra_sweeps.translation import as_search, keys_of_application

    if not program.is_file() and (folder / program).is_file():
        program = folder / program
    if not program.is_file():
        raise InputError(f"--program: there is no file {program}. {missing_file_fix(program)}")
    keys = {key for text in overrides if (key := text.partition("=")[0]).partition(".")[0] in _SEARCH_KEYS}
    others = [text for text in overrides if text.partition("=")[0] not in keys]
    keys -= keys_of_application(sweep, program, others, keys)
    ours = [text for text in overrides if text.partition("=")[0] in keys]
    theirs = [text for text in overrides if text not in ours]
    search = as_search(sweep, program, theirs, has_mode=bool(keys & {"objective", "objective.mode"}))
    if keys and find_application(program.resolve(), sweep.resolve()).has_config_store:
        problem = f"{', '.join(sorted(keys))} went to the search file, since configs that code registers are not read."
        warn(printable(f"{problem} If a key is the application's, write it as ++KEY=VALUE."))
    for warning in search.warnings:
        warn(printable(str(warning)))
    search.data["command"][:0] = ["python", str(program)]
    if "objective.metric" in keys:  # a score that is printed or logged
        del search.data["objective"]["series"]
    if "search.method" in keys:
        search.data["search"].pop("sampler", None)
    elif any(key.startswith("search.sampler") for key in keys):
        search.data["search"].pop("method", None)
    try:
        data = _data_of(load(search.data, ours))
    except InputError as error:  # such as an argument that the sampler does not take
        raise InputError(*(_placed(fault, search) for fault in error.faults)) from None
    # A script outside the file's folder is looked for where the search is started.
    data["command"][1] = os.path.relpath(program, folder if program.resolve().is_relative_to(folder.resolve()) else ".")
    return data


def _placed(fault: Fault | str, search: Document) -> Fault | str:
    if isinstance(fault, Fault) and fault.place.file == DICT:
        return replace(fault, place=search.place(()))
    return fault


def write_new_file(text: str, file: Path, sweep: Path, program: Path | None) -> str:
    """Writes a converted sweep without overwriting anything, and returns what to tell the user."""
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}. Name another file with --output.") from None
    has_script = program and (program.resolve().is_relative_to(file.parent.resolve()) or not program.exists())
    if has_script or (not program and os.path.samefile(file.parent, sweep.parent)):
        return f"Wrote {file}"
    return f"Wrote {file}. Its command runs in its own folder, so check the script's path."
