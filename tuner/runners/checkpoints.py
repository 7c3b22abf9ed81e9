"""Stores the checkpoint that comes with a report as one file in the run, and unpacks it again.

A file keeps its name, and a folder becomes a tar archive. Neither counts until the ledger names it with its checksum.
"""

from __future__ import annotations

import atexit
import shutil
import tarfile
import tempfile
from pathlib import Path

from tuner.core.files import SavedFile, trial_folder
from tuner.errors import DamagedFile, InputError, ReportError
from tuner.record.mirror import download_file
from tuner.record.run import Run
from tuner.record.storage import Store, checksum
from tuner.record.trials import TrialRecord
from tuner.search.attempts import Attempt
from tuner.spec.passing import config_as_passed
from tuner.spec.writer import as_yaml


def _stamps(source: Path) -> dict[Path, int]:
    """Returns when each file was last written."""
    files = filter(Path.is_file, [source, *source.rglob("*")])
    return {file: file.stat().st_mtime_ns for file in files}


def store_checkpoint(store: Store, attempt: Attempt, reports: int, source: Path) -> SavedFile:
    """Copies a file or a folder into the run, as the checkpoint of the attempt's report of this number."""
    stem = f"{trial_folder(attempt.number)}/checkpoint-{attempt.id}-report{reports}"
    if source.is_dir():
        if Path(store.location).resolve().is_relative_to(source.resolve()):
            raise ReportError(f"The checkpoint {source} holds the run itself. Save it in a folder of its own.")
        path = f"{stem}.tar"
    elif source.is_file():
        path = f"{stem}/{source.name}"
    else:
        raise ReportError(f"The checkpoint {source} is neither a file nor a folder. Save it before you report it.")

    before = _stamps(source)
    with store.writing(path) as file:
        if source.is_dir():
            with tarfile.open(file, "w", dereference=True) as archive:
                archive.add(source, arcname=".")
        else:
            shutil.copyfile(source, file)
        if _stamps(source) != before:
            raise ReportError(
                f"The checkpoint {source} changed while it was being copied. Trials share their working directory, "
                "so save it in a tempfile.TemporaryDirectory()."
            )
        return SavedFile(path, file.stat().st_size, checksum(file))


def unpack_checkpoint(store: Store, checkpoint: SavedFile, folder: Path) -> None:
    """Writes the checkpoint's files into a folder.

    Raises:
        DamagedFile: If it is missing, or is not what the ledger says.
    """
    damaged = DamagedFile(store.address(checkpoint.path), checkpoint.path)
    if store.size(checkpoint.path) != checkpoint.size:
        raise damaged
    with store.reading(checkpoint.path) as file:
        if checksum(file) != checkpoint.crc:
            raise damaged
        folder.mkdir(parents=True, exist_ok=True)
        if Path(checkpoint.path).parent.name.startswith("checkpoint-"):
            shutil.copyfile(file, folder / file.name)
            return
        with tarfile.open(file) as archive:
            archive.extractall(folder, filter="data")


def unpack_model(run: Run, trial: TrialRecord, repeat: int | None, folder: Path) -> None:
    """Writes the trial's best checkpoint into a folder or, for a command without one, the files that it saved."""
    saved = run.saved_by_command(trial, repeat)
    if not saved:
        unpack_checkpoint(run.store, run.weights(trial, repeat).saved, folder)
    for name, path in saved.items():
        download_file(run.store, path, folder / name)


def unpack_temporarily(run: Run, trial: TrialRecord, repeat: int | None) -> Path:
    """Returns a folder with the files of the trial's model, which is deleted when this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="tuner-checkpoint-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    unpack_model(run, trial, repeat, folder)
    return folder


def export_checkpoint(run: Run, trial: TrialRecord, folder: Path) -> list[Path]:
    """Writes the files of the trial's model and its config into a folder, and returns their paths."""
    with tempfile.TemporaryDirectory(prefix="tuner-export-") as scratch:
        unpack_model(run, trial, None, Path(scratch))
        config = Path(scratch, "config.yaml")
        if config.exists():  # the checkpoint's own
            config = config.with_name("tuner-config.yaml")
        values = run.state.config(trial)
        if (driver := run.state.last_trainer(trial)).command:
            values = config_as_passed(driver, trial.params, run.state.config(trial, driver))
        config.write_text(as_yaml(values), "utf-8")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return [_copy_into(folder, entry) for entry in sorted(Path(scratch).iterdir())]
        except OSError as error:
            raise InputError(f"{folder}: cannot export here: {error.strerror}. Choose another folder.") from None


def _copy_into(folder: Path, entry: Path) -> Path:
    if entry.is_dir():
        return shutil.copytree(entry, folder / entry.name, dirs_exist_ok=True)
    return shutil.copyfile(entry, folder / entry.name)
