"""Finds the log files in a command's folders, and passes their new rows on."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.runners.command.inbox import Message
from tuner.runners.command.log_files.old_logs import OldLogs, is_event_file
from tuner.runners.command.log_files.rows import MetricMatcher
from tuner.runners.command.log_files.text_file import CSV, ENDINGS, JSON_LINES, TextFile
from tuner.runners.command.models.kinds import SKIPPED_FOLDERS
from tuner.runners.command.startup.tuner_connection import CHORE_SHARE

if TYPE_CHECKING:
    from tuner.runners.command.log_files.event_folder import EventFolder

__all__ = ["CSV", "JSON_LINES", "TENSORBOARD", "LogFiles"]

TENSORBOARD = "tensorboard"
PAUSE_SECONDS = 0.05  # the least time between two looks at the files


def _walk(folders: Sequence[Path]) -> Iterator[tuple[str, str] | None]:
    """Yields the path and the relative path of each file that may be a log, the shallow ones first.

    Each other entry yields None, so that the caller can pause anywhere.
    """
    queue = deque((str(folder), "") for folder in folders)
    while queue:
        folder, prefix = queue.popleft()
        # W&B keeps copies of what it was sent, but scripts also point TensorBoard at its folder.
        is_wandb = "wandb" in prefix.split("/")
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name
                may_be_log = is_event_file(name) or (not is_wandb and name.lower().endswith(ENDINGS))
                if may_be_log and entry.is_file(follow_symlinks=False):
                    yield entry.path, prefix + name
                    continue
                if entry.is_dir(follow_symlinks=False) and name not in SKIPPED_FOLDERS:
                    queue.append((entry.path, f"{prefix}{name}/"))
                yield None


class LogFiles:
    """Follows the TensorBoard, CSV and JSON Lines files below some folders. Make it just before the command starts.

    Args:
        folders: Where to look. They need not exist yet, and links inside them are not followed.
        metric: The objective's name. A text file is passed over unless one of its names could mean that.
        old_logs: Remembers what earlier commands found in these folders.

    Example:
        >>> logs = LogFiles([trial_dir], "val_loss", OldLogs())
        >>> while process.poll() is None:
        ...     rows += logs.poll()
        >>> rows += logs.finish()
    """

    def __init__(self, folders: Sequence[Path], metric: str, old_logs: OldLogs) -> None:
        self._folders = folders
        self._objective = MetricMatcher(metric)
        self._names: dict[str, None] = {}
        self._text_files: dict[str, TextFile] = {}
        self._event_folders: dict[str, EventFolder] = {}
        self._copied_event_files: set[str] = set()
        self._active: dict[TextFile | EventFolder, None] = {}  # read at each poll, and the others once in each search
        self._search = _walk(folders)
        self._next_search = 0.0
        self._next_read = 0.0
        self._old_logs = old_logs
        old_logs.note(filter(None, _walk(folders)), self._objective)

    @property
    def names(self) -> list[str]:
        """The names of the numbers in any log file."""
        return list(self._names)

    def poll(self) -> Iterator[Message]:
        """Yields the rows and steps that have been written since the last call. It may be called at any rate."""
        if time.monotonic() < self._next_read:
            return
        messages = []
        if time.monotonic() >= self._next_search:
            messages += self._continue_search()
        for file in list(self._active):
            messages += self._read(file)
        self._next_read = time.monotonic() + PAUSE_SECONDS
        yield from messages

    def finish(self) -> Iterator[Message]:
        """Yields all that is left, once the command's processes are gone."""
        found = [self._file(*paths) for paths in filter(None, _walk(self._folders))]
        hparams_tables = []
        for file in dict.fromkeys([*self._active, *filter(None, found)]):
            yield from self._read(file)
            while file.is_behind:
                yield from self._read(file)
            if isinstance(file, TextFile) or not file.is_hparams_table:
                yield from file.finish()
            else:
                hparams_tables.append(file)
        # `add_hparams` often repeats the end of a curve, in a folder of its own.
        curves = {tag for folder in self._event_folders.values() for tag in folder.tags}
        for table in hparams_tables:
            for message in table.finish():
                if results := {tag: value for tag, value in (message.metrics or {}).items() if tag not in curves}:
                    yield replace(message, metrics=results)

    def _continue_search(self) -> list[Message]:
        began = time.monotonic()
        messages = []
        for found in self._search:
            file = self._file(*found) if found else None
            if file and file.is_log:
                self._active[file] = None
            elif file:
                messages += self._read(file)
            if time.monotonic() - began > PAUSE_SECONDS:
                break
        else:
            self._search = _walk(self._folders)
        spent = min(time.monotonic() - began, PAUSE_SECONDS)  # an import or a stall does not put the search off
        self._next_search = time.monotonic() + spent / CHORE_SHARE
        return messages

    def _read(self, file: TextFile | EventFolder) -> list[Message]:
        messages = []
        try:
            messages = file.read()
        except OSError:  # it has been deleted, perhaps to be written anew
            file.is_behind = False
        if file.is_log:
            self._active[file] = None
        return messages

    def _file(self, path: str, relative: str) -> TextFile | EventFolder | None:
        with suppress(OSError):  # it has been deleted
            if not is_event_file(os.path.basename(path)):
                return self._text_file(path, relative)
            if self._has_new_events(path):
                return self._event_folder(path, relative)
        return None

    def _has_new_events(self, path: str) -> bool:
        if path in self._event_folders.get(os.path.dirname(path), ()):
            return True
        if path in self._old_logs or path in self._copied_event_files:  # every writer starts a file of its own
            return False
        if not os.lstat(path).st_size:  # an empty file may yet become a copy
            return False
        if self._old_logs.has_copy_at(path):
            self._copied_event_files.add(path)
        return path not in self._copied_event_files

    def _event_folder(self, path: str, relative: str) -> EventFolder:
        folder = os.path.dirname(path)
        if folder not in self._event_folders:
            # TensorBoard takes half a second to import, which most commands never need.
            from tuner.runners.command.log_files.event_folder import EventFolder

            self._event_folders[folder] = EventFolder(TENSORBOARD, os.path.dirname(relative), self._names)
        if path not in self._event_folders[folder]:
            # All of a folder's files are added at once, so that they are read in the order of their writing.
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    has_events = is_event_file(entry.name) and entry.is_file(follow_symlinks=False)
                    if has_events and self._has_new_events(entry.path):
                        self._event_folders[folder].add_file(entry.path)
        return self._event_folders[folder]

    def _text_file(self, path: str, relative: str) -> TextFile | None:
        if path in self._text_files:
            return self._text_files[path]
        if path in self._old_logs and (file := self._old_logs.take_if_changed(path)):
            file.go_on_at(path, self._names)
            self._text_files[path] = file
        elif path not in self._old_logs and os.lstat(path).st_size:  # an empty file may yet become a copy
            file = TextFile(path, relative, self._objective, self._names)
            if self._old_logs.has_copy_at(path):
                file.skip_present_rows()
            self._text_files[path] = file
        return self._text_files.get(path)
