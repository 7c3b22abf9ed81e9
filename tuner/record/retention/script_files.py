"""What trials have left in their working folders and in `${trial_dir}`, and which of it may go for lack of room."""

from __future__ import annotations

import os
import re
import stat
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import NamedTuple

from tuner.core.files import FileStamp, file_stamp, trial_folder
from tuner.core.tracking import LOGGED_FILES
from tuner.record.events import FilesDeleted
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.storage.store import LocalStore, Store

_SCRIPT_FILE = re.compile(
    r"trials/(?P<trial>\d+)/(?P<folder>files|work)(-repeat\d+)?(?P<set_aside>-before-[^/]+)?/(?P<name>[\s\S]+)"
)
_LOG = re.compile(
    r"tfevents|\.(log(\.\d+)?|out|err|csv|tsv|jsonl|ndjson|wandb)$|(^|/)(log|stdout|stderr|mlflow\.db)$"
    r"|(log|metric|histor|progress|result|score|stat|std|out|train)[^/]*\.(txt|json)$|(^|/)logs?/[^/]*\.(txt|json)$"
    r"|(^|/)mlruns/(?!.*artifacts/)|(^|/)\.tuner-[^/]*$"
)


class _Content(NamedTuple):
    """The bytes of a file. Hard links to one file have the same content."""

    size: int
    identity: FileStamp | str  # on an object store, the path


def _listing(store: Store, folder: str) -> Iterator[tuple[str, _Content]]:
    """Yields the path and the content of each file under a folder of the run. Links take no room."""
    if not isinstance(store, LocalStore):
        yield from ((path, _Content(size, path)) for path, size in store.sizes(folder).items())
        return
    for parent, _, names in os.walk(os.path.join(store.root, folder)):
        within_run = os.path.relpath(parent, store.root)
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(parent, name))
                if stat.S_ISREG(status.st_mode):
                    yield f"{within_run}/{name}", _Content(status.st_size, file_stamp(status))


def stored_bytes(store: Store, without: Container[str] = ()) -> int:
    """Returns the room that a run's files take, or would take without those at these paths."""
    return sum(content.size for content in {content for path, content in _listing(store, "") if path not in without})


class ScriptFiles:
    """Keeps count of the files that a run's scripts have written, as of the end of each attempt.

    Attributes:
        size: The bytes that they take together.
        largest_trial: The most bytes that one trial has taken.

    Args:
        state: The run.
        store: Its storage.
        counts_trial_dir: Whether `files/` counts. That of a task holds the figures which the ledger names.
    """

    def __init__(self, state: RunState, store: Store, *, counts_trial_dir: bool = True) -> None:
        self.size = 0
        self.largest_trial = 0
        self._state = state
        self._store = store
        self._folders = ("files", "work") if counts_trial_dir else ("work",)
        self._of_trial: dict[int, dict[str, _Content]] = defaultdict(dict)
        self._names: dict[_Content, dict[str, int]] = {}  # each path of the content, with its trial
        self._expendable: list[_Content] = []  # all but logs and the like, smallest first
        self._expendable_size = 0
        self._add_files_under("trials")

    def measure(self, trial: TrialRecord) -> None:
        """Looks at the trial's files again."""
        for path in list(self._of_trial[trial.number]):
            self._remove(trial.number, path)
        self._add_files_under(trial_folder(trial.number))

    def is_for_a_tracker(self, path: str) -> bool:
        """Returns whether a trial's code has logged the file to a tracker that the search has had at any time."""
        keys = [key for key, pattern in LOGGED_FILES.items() if pattern.search(path)]
        blocks = (driver.settings.get("tracking", {}) for driver in self._state.drivers)
        return any(block.get(key) not in (None, False) for block in blocks for key in keys)

    def free(
        self, excess: int, spared: Callable[[int], bool], negligible: float, *, spares_logged: bool = False
    ) -> list[FilesDeleted]:
        """Picks files to delete, largest first, and counts them as gone.

        Args:
            excess: The bytes to free.
            spared: Returns whether the trial of this number keeps its files. What it has set aside may still go.
            negligible: The smallest files stay, as long as they take no more than these bytes together.
            spares_logged: Whether the files for a tracker stay, since they may not have been sent yet.
        """
        chosen = []
        left = self._expendable_size
        for content in reversed(self._expendable):
            if excess <= 0 or left <= negligible:
                break
            left -= content.size
            names = self._names[content].items()
            if spares_logged and any(self.is_for_a_tracker(path) for path, _ in names):
                continue
            if all(self._is_expendable(path) and (_is_set_aside(path) or not spared(trial)) for path, trial in names):
                chosen.append(content)
                excess -= content.size

        paths: dict[int, list[str]] = defaultdict(list)
        sizes: dict[int, int] = defaultdict(int)
        for content in chosen:
            sizes[next(iter(self._names[content].values()))] += content.size
            for path, trial in list(self._names[content].items()):
                paths[trial].append(path)
                self._remove(trial, path)
        return [FilesDeleted(trial=trial, paths=paths[trial], size=sizes[trial]) for trial in sorted(paths)]

    def besides_logs(self, trial: TrialRecord) -> dict[str, int]:
        """Returns the size of each of a trial's files by its path, without its logs and the source of its scores."""
        files = self._of_trial[trial.number]
        return {path: content.size for path, content in files.items() if not _is_log(path, trial)}

    def _is_expendable(self, path: str) -> bool:
        """Returns whether the file is neither a log, nor the source of the scores, nor perhaps a trial's only model."""
        found = _SCRIPT_FILE.fullmatch(path)
        assert found
        if not self._state.has_trial(int(found["trial"])):
            return False
        trial = self._state.trial(int(found["trial"]))
        return not _is_log(path, trial) and not any(attempt.leaves_loose_model for attempt in trial.attempts)

    def _add_files_under(self, folder: str) -> None:
        sizes: dict[int, int] = defaultdict(int)
        for path, content in _listing(self._store, folder):
            found = _SCRIPT_FILE.fullmatch(path)
            if not found or found["folder"] not in self._folders:
                continue
            trial = int(found["trial"])
            self._of_trial[trial][path] = content
            if content not in self._names:
                self._names[content] = {}
                self.size += content.size
                sizes[trial] += content.size
                if self._is_expendable(path):
                    insort(self._expendable, content)
                    self._expendable_size += content.size
            self._names[content][path] = trial
        self.largest_trial = max([self.largest_trial, *sizes.values()])

    def _remove(self, trial: int, path: str) -> None:
        content = self._of_trial[trial].pop(path)
        del self._names[content][path]
        if self._names[content]:
            return
        del self._names[content]
        self.size -= content.size
        place = bisect_left(self._expendable, content)
        if self._expendable[place : place + 1] == [content]:
            del self._expendable[place]
            self._expendable_size -= content.size


def _is_log(path: str, trial: TrialRecord) -> bool:
    found = _SCRIPT_FILE.fullmatch(path)
    assert found
    samples = [repeat.source.series.sample for repeat in trial.repeats if repeat.source]
    gives_scores = any(sample.partition(": ")[0] == found["name"] for sample in samples)  # a row starts with its path
    return gives_scores or _LOG.search(found["name"].lower()) is not None


def _is_set_aside(path: str) -> bool:
    found = _SCRIPT_FILE.fullmatch(path)
    return found is not None and found["set_aside"] is not None
