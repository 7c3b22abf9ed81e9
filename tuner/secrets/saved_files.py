"""Takes secrets out of the small text files that the user's code writes into a run, such as a copy of its config."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuner.secrets import redaction
from tuner.secrets.placeholders import active

MAX_TEXT_BYTES = 1 << 20


def as_text(content: bytes) -> str | None:
    """Returns a file's text, or None for a binary file, which may not survive an edit."""
    with suppress(UnicodeDecodeError):
        return None if b"\0" in content else content.decode()
    return None


def _rewrite(folder: Path, change: Callable[[str], object]) -> None:
    if not redaction.spellings:
        return
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            with suppress(OSError):
                if file.is_symlink() or not file.is_file() or file.stat().st_size > MAX_TEXT_BYTES:
                    continue
                text = as_text(file.read_bytes())
                if text is not None and (changed := str(change(text))) != text:
                    replace_content(file, changed.encode())


def replace_content(file: Path, content: bytes) -> None:
    """Replaces a file in one step. It keeps its times, by which older files are told from newer ones."""
    status = file.stat()
    part = file.with_name(f"{file.name}.tuner-part")
    try:
        part.write_bytes(content)
        part.chmod(status.st_mode)
        os.utime(part, ns=(status.st_atime_ns, status.st_mtime_ns))
        part.replace(file)
    finally:
        part.unlink(missing_ok=True)


def hide_in(folder: Path) -> None:
    """Puts placeholders into the text files under a folder that nothing is writing to."""
    _rewrite(folder, active().hide)


def fill_in(folder: Path) -> None:
    """Undoes `hide_in`, for the code that resumes from those files."""
    _rewrite(folder, active().fill)


@contextmanager
def filled_meanwhile(*folders: Path) -> Iterator[None]:
    """Gives the files under some folders their secrets within the block, and takes them out after it."""
    for folder in folders:
        fill_in(folder)
    try:
        yield
    finally:
        for folder in folders:
            hide_in(folder)
