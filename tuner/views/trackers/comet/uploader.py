"""The process that talks to Comet. It is a process of its own, since only that can be stopped when Comet stalls.

`Uploader` is the caller's end of it, and `main` is the process, which answers each line of its input with one line.
"""

from __future__ import annotations

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, NoReturn

from tuner.storage.lock import follow_lease
from tuner.storage.store import Store, open_store
from tuner.views.trackers.comet.sdk import api_key
from tuner.views.trackers.comet.session import Request, Session, answer, give_up
from tuner.views.trackers.helper_process import start_helper, stop_helper
from tuner.views.trackers.sending import Result

if TYPE_CHECKING:
    from tuner.spec.settings.blocks import Comet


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
            self._process = start_helper(__name__, self._store)
        request = Request(list(running), self._settings.project, self._settings.workspace)
        with suppress(BrokenPipeError):
            print(json.dumps(asdict(request)), file=self._process.stdin, flush=True)
        assert self._process.stdout
        result = Result(failure="the upload stopped", is_reachable=False)
        if line := self._process.stdout.readline():
            result = Result(**json.loads(line))
        if not result.is_reachable:
            self.close()
        return result

    def close(self) -> None:
        """Ends the process."""
        if self._process is not None:
            stop_helper(self._process)
            self._process = None


def _read_requests(requested: queue.Queue[Request]) -> NoReturn:
    for line in sys.stdin:
        requested.put(Request(**json.loads(line)))
    os._exit(0)  # the parent is gone


def main() -> None:
    """Serves the requests on standard input, after a first line with the run's location."""
    store = open_store(sys.stdin.readline().rstrip("\n"))
    follow_lease(store)
    requested: queue.Queue[Request] = queue.Queue()
    threading.Thread(target=_read_requests, args=(requested,), daemon=True).start()
    session = Session(store, api_key() or "")
    try:
        while True:
            answer(session.send_round(requested.get()))
    except Exception as error:
        give_up(session.explain(error))


if __name__ == "__main__":
    main()
