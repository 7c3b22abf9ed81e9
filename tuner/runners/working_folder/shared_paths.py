"""Notices a change to what a working folder only links to, and so shares with the user and with other trials."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tuner.runners.working_folder.image import Image, is_managed

MAX_WATCHED = 200_000  # entries behind each link, nearest first, which take a second or two to look at


def _is_incidental(name: str) -> bool:
    """Returns whether merely reading code or data leaves a file or a folder of this name."""
    return name == "__pycache__" or name.endswith(".lock")


def _changes_under(top: Path, since: int) -> Iterator[str | None]:
    """Looks at each entry under a path, and yields its path if it has changed since a time, or else None."""
    waiting = deque([top])
    while waiting:
        path = waiting.popleft()
        try:
            has_changed = path.stat().st_ctime_ns > since
            if not path.is_dir():
                yield str(path) if has_changed and path.is_file() else None
                continue
            if is_managed(path):
                continue
            with os.scandir(path) as listing:
                entries = list(listing)
            is_explained = False  # a folder changes with each entry that is added, and with each that is deleted
            for entry in entries:
                is_new = entry.stat(follow_symlinks=False).st_ctime_ns > since
                is_explained |= is_new
                if _is_incidental(entry.name):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(Path(entry.path))
                else:
                    yield entry.path if is_new else None
            yield str(path) if has_changed and not is_explained else None
        except OSError:  # it cannot be read, or the user's own link leads nowhere
            continue


def records_access(folder: Path) -> bool:
    """Returns whether following a link in this folder sets the link's time of access."""
    probe = folder / ".tuner-probe"
    probe.symlink_to(".")
    os.utime(probe, ns=(0, 0), follow_symlinks=False)
    probe.stat()
    was_recorded = probe.lstat().st_atime_ns > 0
    probe.unlink()
    return was_recorded


def changed_shared_path(image: Image, root: Path, *, knows_use: bool) -> str | None:
    """Returns a path behind a link that has changed since the freeze, if any has.

    Only the links that trials have followed are looked at, so the user's other work stops no search.

    Args:
        image: What was frozen.
        root: A copy of it, whose links were given an access time of 0.
        knows_use: Whether the disk keeps access times. If not, all that is linked within the project is looked at.
    """
    for name, target in image.links_in_reach().items():
        was_used = os.lstat(f"{root}/{name}").st_atime_ns > 0 if knows_use else target.is_relative_to(image.project)
        if was_used and not _is_incidental(target.name):
            changes = islice(_changes_under(target, image.frozen_at), MAX_WATCHED)
            if changed := next(filter(None, changes), None):
                return changed
    return None
