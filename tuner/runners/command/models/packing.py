"""Chooses the files that go with one score, and packs them."""

from __future__ import annotations

import os
import tarfile
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tuner.core.files import saved_name
from tuner.record.code.file_kinds import MAX_FILE_BYTES
from tuner.runners.command.models import kinds
from tuner.runners.command.models.pairing import Pairing
from tuner.runners.command.models.versions import Version
from tuner.runners.reports.archive import add_file, add_link
from tuner.runners.working_folder.changes import Listing
from tuner.runners.working_folder.folder import kept_name


@dataclass(frozen=True)
class Folders:
    """The folders that only one attempt writes to.

    Attributes:
        own: The one that `${trial_dir}` names.
        working: The command's working directory.
        copy: The copy that holds the working directory and what lies above it.
        list_copy: Returns what the copy holds, which is the same object for as long as nothing changes.
    """

    own: Path
    working: Path
    copy: Path
    list_copy: Callable[[], Listing]

    def is_own(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.own}/")

    def holds(self, path: str) -> bool:
        return self.is_own(path) or f"{path}/".startswith(f"{self.copy}/")

    def name_of(self, path: str) -> str | None:
        """Returns a path's name in an export, or None for a tracker's own file."""
        return saved_name(os.path.relpath(path, self.own) if self.is_own(path) else kept_name(path, self.working))


def _top(name: str) -> str:
    return name.partition("/")[0]


def files_of(pairing: Pairing, index: int) -> list[Version]:
    """Returns the model of one score with what goes with it, and neither other scores' models nor large downloads."""
    files = pairing.files_at(index)
    owners = pairing.owners
    models = set(pairing.models)
    latest: dict[str, int] = {}
    for file in files:
        latest[file.family] = max(owners[file], latest.get(file.family, -1))

    # A tokenizer or a link to the best checkpoint is often written only at the end.
    end = max(owners.values())
    at_end = [file for file in pairing.files_at(end) if owners[file] > index]
    families = {file.family for file in owners if owners[file] < end} | latest.keys()
    files += [file for file in at_end if file.family not in families and file not in models]

    targets = tuple(f"{file.target}/" for file in files if file.target and owners[file] >= index)
    # Such as a checkpoint of every tenth epoch beside `best.pt`. A part that is saved once, at the start, stays.
    retrained = {file.family for file in models if owners[file] > 0}
    outdated = {file for file in models if owners[file] < index and file.family in retrained}
    left_out = _downloads(pairing, files) | (outdated if any(owners[file] == index for file in models) else set())
    return [
        file
        for file in files
        if f"{file.path}/".startswith(targets) or (owners[file] >= latest.get(file.family, -1) and file not in left_out)
    ]


def _downloads(pairing: Pairing, files: list[Version]) -> set[Version]:
    """Returns the files that were written only before the first score, where they outweigh the model."""
    rewritten = {version.family for version, owner in pairing.owners.items() if owner > 0}
    models = set(pairing.models)
    early = [file for file in files if file.family not in rewritten and file not in models]
    sizes: Counter[str] = Counter()
    for file in early:
        sizes[_top(file.name)] += file.size
    limit = max(MAX_FILE_BYTES, 2 * sum(file.size for file in files if file in models))
    return {
        file
        for file in early
        if sizes[_top(file.name)] > (MAX_FILE_BYTES if kinds.is_in_data_folder(file.name) else limit)
    }


def pack(target: Path, folders: Folders, files: list[Version], logs: Iterable[str], written: Iterable[str]) -> None:
    """Writes an archive. If the two folders have a name in common, the working folder's files go under `work/`.

    Args:
        target: The archive's path.
        folders: Where the files are from.
        files: The model's files and links.
        logs: The paths of logs, which are taken as they are now.
        written: The paths of all that the script has written.

    Raises:
        LostVersion: If the content of a file is gone.
    """
    paths = [*(file.path for file in files if not _is_wandbs_link(file)), *logs]
    names = {path: folders.name_of(path) or "" for path in paths}
    own = {_top(name) for path, name in names.items() if folders.is_own(path)}
    prefix = "work/" if any(_top(name) in own for path, name in names.items() if not folders.is_own(path)) else ""
    names = {path: name if folders.is_own(path) else prefix + name for path, name in names.items()}
    versions = {file.path: file for file in files}
    # Of two with one name, the copy in W&B's folder gives way.
    by_name = {names[path]: path for path in sorted(names, key=lambda path: not path.endswith(f"/{names[path]}"))[::-1]}

    with tarfile.open(target, "w") as archive:
        for name, path in sorted(by_name.items()):
            version = versions.get(path)
            if version is None:
                _add_as_it_is(archive, name, path)
            elif version.target is None:
                assert version.status
                with version.reading() as stream:
                    add_file(archive, name, stream, version.status)
            elif inner := _name_of_target(version.target, names):
                add_link(archive, name, inner)
            elif not folders.holds(real := os.path.realpath(version.target)):
                add_link(archive, name, real)
            elif real not in written:  # one of the project's own files
                _add_as_it_is(archive, name, real)


def _is_wandbs_link(file: Version) -> bool:
    """Returns whether `wandb.save` made it, for a file that is kept in its own right."""
    return file.target is not None and "/wandb/" in file.path and file.target.endswith(f"/{file.name}")


def _name_of_target(target: str, names: dict[str, str]) -> str | None:
    """Returns the name in the archive of a file, or of a folder with files in it."""
    for place in (target, os.path.realpath(target)):
        for path, name in names.items():
            if f"{path}/".startswith(f"{place}/"):
                return f"/{name}".removesuffix(path.removeprefix(place)).lstrip("/") or "."
    return None


def _add_as_it_is(archive: tarfile.TarFile, name: str, path: str) -> None:
    with suppress(FileNotFoundError):
        if os.path.isfile(path):
            with open(path, "rb") as stream:
                add_file(archive, name, stream, os.fstat(stream.fileno()))
