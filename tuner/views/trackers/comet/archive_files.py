"""The archives in a run's `comet` folder, each of which holds one batch of a trial's entries.

An archive's name says which entries it holds. Once it is sent, an empty marker of the same name takes its place, so the
folder alone tells what Comet still lacks.
"""

from __future__ import annotations

import io
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.storage.store import Store
from tuner.views.trackers.journal import Batch, Cursor

FOLDER = "comet"
SENT = ".sent"
# The files in an archive. The first two are Comet's own.
MESSAGES = "messages.json"
EXPERIMENT = "experiment.json"
NOTIFICATIONS = "notifications.json"
FORMER_WINNERS = "former_winners.json"  # the keys of the experiments that lose the winner's tag
BEST_TAG = "best"
_NAME = re.compile(rf"{FOLDER}/trial-(\d+)-e(\d+)-(\d+)-l(\d+)-(\d+)\.zip(\.sent)?")

Message = dict[str, Any]


@dataclass(frozen=True, order=True)
class Archive(Batch):
    """The file that holds a batch, or the marker that has taken its place."""

    is_sent: bool = False

    @property
    def path(self) -> str:
        events = f"e{self.start.events}-{self.end.events}"
        logs = f"l{self.start.logs}-{self.end.logs}"
        return f"{FOLDER}/trial-{self.trial:04d}-{events}-{logs}.zip"


def archives_in(store: Store) -> list[Archive]:
    """Returns the archives, sent or not, in order."""
    found: dict[str, Archive] = {}
    for path in sorted(store.sizes(FOLDER)):  # a marker sorts after its archive, and so replaces it
        if match := _NAME.fullmatch(path):
            trial, first_event, last_event, first_log, last_log = map(int, match.groups()[:5])
            start = Cursor(first_event, first_log)
            archive = Archive(trial, start, Cursor(last_event, last_log), is_sent=bool(match[6]))
            found[archive.path] = archive
    return sorted(found.values())


def count_unsent(store: Store) -> int:
    """Returns the number of archives that wait to be sent."""
    return sum(not archive.is_sent for archive in archives_in(store))


def read_messages(text: bytes) -> list[Message]:
    """Parses an archive's file of messages."""
    return [json.loads(line) for line in text.splitlines()]


def write_messages(messages: Iterable[Message]) -> str:
    """Returns the text of an archive's file of messages."""
    return "".join(f"{json.dumps(message)}\n" for message in messages)


def with_files(file: Path, files: Mapping[str, str]) -> bytes:
    """Returns a copy of an archive's file in which these files are added or replaced."""
    copy = io.BytesIO()
    with zipfile.ZipFile(file) as original, zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED) as zipped:
        for member in original.infolist():
            if member.filename not in files:
                zipped.writestr(member, original.read(member))
        for name, text in files.items():
            zipped.writestr(name, text)
    return copy.getvalue()
