"""Starts the process that talks to Comet, and asks it for rounds of sending."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from tuner.spec.settings.blocks import Comet
from tuner.storage.store import Store
from tuner.views.trackers.helper_process import start_helper, stop_helper


@dataclass(frozen=True)
class Request:
    """Asks for every unsent archive to be sent. The experiments of trials that are not `running` are ended."""

    running: list[int]
    project: str | None
    workspace: str | None


@dataclass
class Result:
    """How a round of sending went."""

    failure: str | None = None  # why something is still to be sent
    is_reachable: bool = True
    skipped: list[str] = field(default_factory=list)  # the assets that Comet refuses for good


class Uploader:
    """Sends a run's archives to Comet, through a process that is started anew whenever it has given up.

    Args:
        store: The run's folder.
        settings: The search file's `tracking.comet`.
    """

    def __init__(self, store: Store, settings: Comet) -> None:
        self._store = store
        self._settings = settings
        self._process: subprocess.Popen[str] | None = None

    def send(self, running: Iterable[int] = ()) -> Result:
        """Sends what waits, and keeps the experiments of these trials alive until the next call."""
        if self._process is None:
            self._process = start_helper("tuner.views.trackers.comet.session", self._store)
        request = Request(list(running), self._settings.project, self._settings.workspace)
        with suppress(BrokenPipeError):
            print(json.dumps(asdict(request)), file=self._process.stdin, flush=True)
        assert self._process.stdout
        result = Result(failure="the upload stopped", is_reachable=False)
        if answer := self._process.stdout.readline():
            result = Result(**json.loads(answer))
        if not result.is_reachable:
            self.close()
        return result

    def close(self) -> None:
        """Ends the process."""
        if self._process is not None:
            stop_helper(self._process)
            self._process = None
