"""Packs a model's files into one tar archive, and unpacks them. Links survive, and secrets stay out."""

from __future__ import annotations

import io
import os
import stat
import tarfile
from pathlib import Path
from typing import BinaryIO

from tuner.secrets.placeholders import active
from tuner.secrets.saved_files import MAX_TEXT_BYTES, as_text


def without_secrets(content: bytes) -> bytes:
    """Returns a small file's content, with placeholders for any secrets if it is text."""
    text = as_text(content)
    return content if text is None else str(active().hide(text)).encode()


def add_file(archive: tarfile.TarFile, name: str, stream: BinaryIO, status: os.stat_result) -> None:
    """Adds a regular file, with the size, the mode and the time in `status`."""
    member = tarfile.TarInfo(name)
    member.size = status.st_size
    member.mode = stat.S_IMODE(status.st_mode)
    member.mtime = int(status.st_mtime)
    if member.size <= MAX_TEXT_BYTES:
        content = without_secrets(stream.read())
        member.size = len(content)
        stream = io.BytesIO(content)
    archive.addfile(member, stream)


def add_link(archive: tarfile.TarFile, name: str, target: str) -> None:
    """Adds a link. Its target is another member's name, or an absolute path outside the archive."""
    member = tarfile.TarInfo(name)
    member.type = tarfile.SYMTYPE
    member.linkname = target if os.path.isabs(target) else os.path.relpath(f"/{target}", os.path.dirname(f"/{name}"))
    archive.addfile(member)


def add_folder(archive: tarfile.TarFile, folder: Path, name: str = ".", above: tuple[Path, ...] = ()) -> None:
    """Adds all that a folder holds, except pipes, sockets and broken links.

    A link within the folder stays a link. One that leaves it is replaced with what it leads to, which may not last.
    """
    folder = folder.resolve()
    top = above[0] if above else folder
    archive.add(folder, name, recursive=False)
    for entry in sorted(folder.iterdir()):
        member = f"{name}/{entry.name}"
        real = Path(os.path.realpath(entry))
        if entry.is_symlink() and real.is_relative_to(top) and real.exists():
            add_link(archive, member, str(real.relative_to(top)))
        elif real.is_file():
            with real.open("rb") as stream:
                add_file(archive, member, stream, real.stat())
        elif real.is_dir() and not any(path.is_relative_to(real) for path in (*above, folder)):
            add_folder(archive, real, member, (*above, folder))


def _checked(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """Lets nothing be written outside the folder, though a link may lead there."""
    if member.isdev():  # a pipe
        return None
    if member.issym() and os.path.isabs(member.linkname):
        return tarfile.data_filter(member.replace(linkname="."), folder).replace(linkname=member.linkname)
    return tarfile.data_filter(member, folder)


def unpack(file: Path, folder: Path) -> None:
    """Writes an archive's members into a folder."""
    with tarfile.open(file) as archive:
        archive.extractall(folder, filter=_checked)
