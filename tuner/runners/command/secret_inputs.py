"""Gives a command the values of its secrets, without leaving them in the run."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tuner.planning.attempts import Attempt
from tuner.runners.command.files import TrialFolders
from tuner.secrets.placeholders import names_in, reveal


@contextmanager
def with_secrets(attempt: Attempt, folders: TrialFolders, scratch: Path) -> Iterator[tuple[Attempt, TrialFolders]]:
    """Yields the attempt and the folders as the command gets them.

    If its config holds a secret, its inputs are written again into a private folder under `scratch`.
    """
    if not names_in([attempt.config, attempt.params]):
        yield attempt, folders
        return
    attempt = replace(attempt, config=reveal(attempt.config), params=reveal(attempt.params))
    with tempfile.TemporaryDirectory(dir=scratch) as private:
        folders = replace(folders, inputs=Path(private))
        folders.write_inputs(attempt)
        yield attempt, folders
