"""References to the files that trials write into a run."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from tuner.core.tracking import RESUMES_FILE

MARKER = "run.json"  # the file that makes a folder a run
DICT = "<dict>"  # in the place of a file's name, for a search that is given as a dict
IN_MEMORY = "<memory>"  # likewise, for a task that is given as a class or a function itself
SHARED_FOLDER = "shared"
LINKS_FILE = ".tuner-links.json"  # lists the links of a folder on an object store
# What a script has saved in `wandb.run.dir`, beside W&B's own files.
_IN_WANDB_RUN = re.compile(
    r"(?:.*/)?wandb/(?:offline-)?run-[^/]+/files/"
    r"(?!wandb-|config\.yaml|requirements\.txt|output\.log|conda-env|diff.*\.patch|code/|media/)(.+)"
)

FileStamp = tuple[int, int, int]


def file_stamp(status: os.stat_result) -> FileStamp:
    """Returns what changes whenever a local file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class SharedFile(NamedTuple):
    """The bytes of a frozen tensor, which a run stores once for all the files that need them."""

    digest: str
    size: int  # in bytes

    @property
    def path(self) -> str:
        """The path within the run."""
        return f"{SHARED_FOLDER}/{self.digest}.bin"


@dataclass(frozen=True, slots=True)
class SavedFile:
    """Weights, a snapshot or a checkpoint."""

    path: str  # within the run
    size: int  # in bytes, without the shared files
    crc: int = 0
    shared: frozenset[SharedFile] = frozenset()  # what it needs besides itself


@dataclass(frozen=True, slots=True)
class MediaFile:
    """A figure, a sound or a text that an evaluation gave in place of a number."""

    kind: str
    path: str  # within the run


def trial_folder(number: int) -> str:
    """Returns the path, within the run, under which a trial's files lie."""
    return f"trials/{number:04d}"


def command_folder(number: int, repeat: int) -> str:
    """Returns the path, within the run, of the folder that a command knows as `${trial_dir}`."""
    if repeat:
        return f"{trial_folder(number)}/files-repeat{repeat}"
    return f"{trial_folder(number)}/files"


def saved_name(relative: str) -> str | None:
    """Returns the name in an export of a file that a command has written, or None for a tracker's own file."""
    if found := _IN_WANDB_RUN.fullmatch(relative):
        return found[1]
    is_trackers = bool({"wandb", "mlruns"} & set(relative.split("/")[:-1]))
    return None if is_trackers or relative in (LINKS_FILE, RESUMES_FILE) else relative


def written_folder(number: int, repeat: int) -> str:
    """Returns the path, within the run, of the folder with what a command wrote to relative paths."""
    if repeat:
        return f"{trial_folder(number)}/work-repeat{repeat}"
    return f"{trial_folder(number)}/work"
