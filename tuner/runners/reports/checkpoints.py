"""Stores the checkpoint that comes with a report as one file in the run, and unpacks it again.

A file keeps its name, and a folder becomes a tar archive. Neither counts until the ledger names it with its checksum.
"""

from __future__ import annotations

import atexit
import os
import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from tuner.core.files import FileStamp, SavedFile, file_stamp, trial_folder
from tuner.errors import DamagedFile, InputError, ReportError, SearchFailed
from tuner.planning.attempts import Attempt
from tuner.record.run import Run
from tuner.record.trials import TrialRecord
from tuner.runners.code.task_code import code_of_run
from tuner.runners.reports import archive
from tuner.secrets.placeholders import active_kept
from tuner.secrets.saved_files import MAX_TEXT_BYTES, fill_in
from tuner.storage.mirror import download_file
from tuner.storage.store import LocalStore, Store, checksum


def _stamps(source: Path) -> dict[Path, FileStamp]:
    """Returns when each file was last written."""
    files = filter(Path.is_file, [source, *source.rglob("*")])
    return {file: file_stamp(file.stat()) for file in files}


def check_checkpoint(store: Store, source: Path) -> None:
    """Raises ReportError unless a file or a folder can be a checkpoint."""
    if not source.is_dir() and not source.is_file():
        raise ReportError(f"The checkpoint {source} is neither a file nor a folder. Save it before you report it.")
    if source.is_dir() and Path(store.location).resolve().is_relative_to(source.resolve()):
        raise ReportError(f"The checkpoint {source} holds the run itself. Save it in a folder of its own.")


def checkpoint_stem(attempt: Attempt, reports: int, serial: int = 0) -> str:
    """Returns the path, without an ending, for the files of a report. A serial number tells several of them apart."""
    return f"{trial_folder(attempt.number)}/checkpoint-{attempt.id}{f'.{serial}' if serial else ''}-report{reports}"


def store_checkpoint(store: Store, attempt: Attempt, reports: int, source: Path) -> SavedFile:
    """Copies a file or a folder into the run, as the checkpoint of the attempt's report of this number."""
    stem = checkpoint_stem(attempt, reports)
    path = f"{stem}.tar" if source.is_dir() else f"{stem}/{source.name}"
    before = _stamps(source)
    with store.writing(path) as file:
        if source.is_dir():
            with tarfile.open(file, "w") as tar:
                archive.add_folder(tar, source)
        elif source.stat().st_size <= MAX_TEXT_BYTES:
            file.write_bytes(archive.without_secrets(source.read_bytes()))
        else:
            shutil.copyfile(source, file)
        if _stamps(source) != before:
            raise ReportError(
                f"The checkpoint {source} changed while it was being copied. Report it once it is whole, "
                "at a path that no other trial writes to."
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
        else:
            archive.unpack(file, folder)


def unpack_model(run: Run, trial: TrialRecord, repeat: int | None, folder: Path) -> None:
    """Writes the files of the trial's result into a folder."""
    saved = run.saved_by_command(trial, repeat)
    if not saved:
        try:
            unpack_checkpoint(run.store, run.weights(trial, repeat).saved, folder)
        except DamagedFile as error:
            raise SearchFailed(f"{error}. Run the search again to restore the winner's model.") from None
    for name, path in saved.items():
        if isinstance(run.store, LocalStore) and (run.store.root / path).is_symlink():
            _copy_link(run.store.root / path, Path(path), folder / name)
        else:
            download_file(run.store, path, folder / name)


def _copy_link(link: Path, path: Path, place: Path) -> None:
    """Copies a link that a command has left. One that leads into its own folder still does, if the run has moved."""
    target = os.readlink(link)
    own_folder = "/".join(path.parts[:3])
    if os.path.isabs(target) and f"/{own_folder}/" in target:
        target = os.path.relpath(target[target.rindex(f"/{own_folder}/") :], f"/{path.parent}")
    place.parent.mkdir(parents=True, exist_ok=True)
    place.symlink_to(target)


@active_kept()
def unpack_temporarily(run: Run, trial: TrialRecord, repeat: int | None) -> Path:
    """Returns a folder with the files of the trial's model, which is deleted when this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="tuner-checkpoint-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    unpack_model(run, trial, repeat, folder)
    with suppress(InputError):  # the model is of use even if the copy of the code is damaged
        code_of_run(run.store, run.state.last_trainer(trial))  # reads the secrets again, also those of source files
    fill_in(folder)
    return folder
