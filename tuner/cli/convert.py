"""`tuner convert`: the search file that a W&B sweep file stands for."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from tuner.api import load
from tuner.errors import InputError
from tuner.spec.files.writer import as_yaml
from tuner.spec.importers.sweeps.translation import is_sweep
from tuner.spec.loading.merging import read_document


def converted(sweep: Path, overrides: Iterable[str] | None) -> str:
    """Returns the text of a search file that runs the same search, and resumes the sweep's own run."""
    if not is_sweep(read_document(sweep).data):
        raise InputError(f"{sweep}: this is not a W&B sweep file, which has `parameters` and no `task` or `space`.")
    spec = load(sweep, overrides)
    data = {"name": spec.name, **spec.secrets.fill(spec.document.data)}
    for key, default in (("base", {}), ("loop", {"length": None})):  # loading has filled these in
        if data.get(key) == default:
            del data[key]
    return as_yaml(data, compact=True)


def write_new_file(text: str, file: Path, sweep: Path) -> str:
    """Writes a converted sweep without overwriting anything, and returns what to tell the user."""
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}. Name another file with --output.") from None
    if os.path.samefile(file.parent, sweep.parent):
        return f"Wrote {file}"
    return f"Wrote {file}. Its command runs in its own folder, so check the script's path."
