"""What the trackers that have a server share: when to send, when to try again, and what to tell the user."""

from __future__ import annotations

import logging
import time
from abc import abstractmethod
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, ClassVar

import requests

from tuner.core.states import TrialState
from tuner.errors import SearchFailed
from tuner.record.run import Run
from tuner.record.text import MAX_LISTED, counted, one_line
from tuner.secrets.redaction import redact
from tuner.views.trackers.base import Tracker

logger = logging.getLogger(__name__)

ANSWER_SECONDS = 5  # for a server to show that it is there
STALL_SECONDS = 60
MIN_BYTES_A_SECOND = 100_000
RETRY_SECONDS = 60
QUICK_RETRY_SECONDS = (0.5, 2.0)  # before each further try, while a server answers with errors of its own


@dataclass
class Result:
    """How a round of sending went."""

    failure: str | None = None  # why something is still to be sent
    is_reachable: bool = True
    is_server_error: bool = False  # the server is done with the request that failed, so a new round is safe
    skipped: list[str] = field(default_factory=list)  # the files that the server refuses for good
    unchanged: int = 0  # how much of what waited the server turned out to have


def explain(error: BaseException | str) -> str:
    """Returns an error as one line without secrets."""
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return one_line(redact(text), 400)


def _outage_at(address: str) -> Result | None:
    """Says why a server is down, if it is. The tools' own clients take minutes of retries to find that."""
    try:
        status = requests.get(address, timeout=ANSWER_SECONDS).status_code
    except requests.exceptions.SSLError:
        return None  # it answers, and the tool's client may have certificates of its own
    except requests.RequestException as error:
        return Result(explain(f"no answer from {address} ({type(error).__name__})"), is_reachable=False)
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return Result(explain(f"{address} answered with status {status}"), is_reachable=False, is_server_error=True)
    return None


def seconds_to_send(size: int) -> float:
    """Returns the time after which the sending of this many bytes counts as stalled."""
    return STALL_SECONDS + size / MIN_BYTES_A_SECOND


class SendingTracker(Tracker):
    """A tracker whose tool has a server. Its `deliver` only prepares, and `send` is all that touches the network.

    `send` may be cut short at any moment, so it has to find out for itself what the server still lacks.

    Attributes:
        is_reachable: Whether the server answered when it was last tried.
        has_stopped: Whether the search has no driver any more.
    """

    name: ClassVar[str]
    unit: ClassVar[str] = "trial"  # what `count_waiting` counts
    folder: ClassVar[str | None] = None  # of the run, with the tool's offline files
    send_seconds: ClassVar[float] = 10
    health_path: ClassVar[str] = ""  # on the server, whose status shows whether that is up
    api_path: ClassVar[str] = ""  # where any answer shows that it gets work done

    def __init__(self, run: Run, settings: Any) -> None:
        super().__init__(run, settings)
        self.is_reachable = not self.is_offline() and not self.missing_key()
        self.has_stopped = False
        self._may_send = self.is_reachable
        self._has_warned = False
        self._skipped: list[str] = []
        self._running: list[int] = []  # as the server last heard
        self._is_sending = False
        self._send_at = 0.0
        self._is_time_to_send = True

    @abstractmethod
    def count_waiting(self) -> int:
        """Returns how much has been delivered, and has not reached the server."""

    @abstractmethod
    def server(self) -> str | None:
        """Returns the server's address without a final slash, or None if the tool is not reached over HTTP."""

    @abstractmethod
    def send(self, running: list[int]) -> Result:
        """Sends what waits. What goes wrong with one trial must not keep the others back."""

    def is_offline(self) -> bool:
        """Returns whether the user wants nothing sent until `tuner sync`."""
        return False

    def missing_key(self) -> str | None:
        """Says how to log in, if the tool has no credentials."""
        return None

    def close(self) -> None:
        """Ends whatever `send` has started."""

    def is_stuck(self) -> bool:
        if not self._is_sending or not (server := self.server()):
            return False
        outage = _outage_at(server + self.api_path)
        return outage is not None and not outage.is_server_error and self._is_sending

    def catch_up(self, *, is_last: bool) -> None:
        if not self._may_send and not self._has_warned and not self.is_offline():
            self._warn_once(str(self.missing_key()))
        self.has_stopped = is_last
        self._is_time_to_send = is_last or time.monotonic() > self._send_at
        super().catch_up(is_last=is_last)
        if self._is_time_to_send:
            has_failed = self._may_send and self._send_and_warn(is_last=is_last)
            self._send_at = time.monotonic() + (RETRY_SECONDS if has_failed else self.send_seconds)

    def sync(self) -> str:
        """Sends whatever the server lacks of a run that has stopped, and returns what to tell the user.

        Raises:
            SearchFailed: If something is still to be sent afterwards.
        """
        self.has_stopped = not self.run.is_live
        super().catch_up(is_last=True)
        waiting = self.count_waiting()
        if not waiting:
            return f"{self.name} has all of this run already."
        if missing := self.missing_key():
            place = self.run.store.address(self.folder or "")
            raise SearchFailed(f"{missing}, so nothing was sent. Waiting in {place}: {counted(waiting, self.unit)}.")
        result = self._send_with_retries([])
        skipped = self._skipped_lines(result.skipped)
        if result.failure:
            lacking = counted(self.count_waiting(), self.unit)
            failure = f"{self.name} lacks {lacking} of this run: {result.failure}. Run `tuner sync` again later."
            raise SearchFailed("\n".join([failure, *skipped]))
        if waiting == result.unchanged:
            return f"{self.name} has all of this run already."
        return "\n".join([f"Sent {counted(waiting - result.unchanged, self.unit)} to {self.name}.", *skipped])

    def _send_with_retries(self, running: list[int]) -> Result:
        """Repeats whole rounds, since a single request that failed may have taken effect all the same."""
        result = self._send_if_up(running)
        for seconds in QUICK_RETRY_SECONDS:
            if not result.is_server_error:
                break
            time.sleep(seconds)
            earlier, result = result, self._send_if_up(running)
            result.skipped = list(dict.fromkeys(earlier.skipped + result.skipped))
            result.unchanged += earlier.unchanged
        return result

    def _send_if_up(self, running: list[int]) -> Result:
        server = self.server()
        if server and (outage := _outage_at(server + self.health_path)):
            return outage
        self._is_sending = True
        try:
            return self.send(running)
        finally:
            self._is_sending = False

    def _send_and_warn(self, *, is_last: bool) -> bool:
        """Sends if there is news, and returns whether that failed."""
        running = []
        if not is_last:
            running = [trial.number for trial in self.journal.state.all_trials() if trial.state is TrialState.RUNNING]
        if self.is_reachable and running == self._running and not self.count_waiting():
            return False
        result = self._send_with_retries(running)
        self._running = running
        self.is_reachable = result.is_reachable

        told = len(self._skipped_lines(self._skipped))
        self._skipped += result.skipped
        for line in self._skipped_lines(self._skipped)[told:]:
            logger.warning(line)
        if not result.is_reachable:
            self._warn_once(f"{self.name} cannot be reached ({result.failure})")
        elif result.failure and is_last:
            logger.warning("%s lacks some of this run (%s). `tuner sync` sends the rest.", self.name, result.failure)
        return result.failure is not None

    def _skipped_lines(self, files: list[str]) -> list[str]:
        lines = [f"{self.name} refuses {file}, so that is skipped." for file in files[:MAX_LISTED]]
        if len(files) > MAX_LISTED:
            lines.append(f"{self.name} refuses further files, which are skipped too. The run's folder has them all.")
        return lines

    def _warn_once(self, why: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        if self.folder:
            place = self.run.store.address(self.folder)
            logger.warning("%s, so it works offline, in %s. `tuner sync` sends that later.", why, place)
        else:
            logger.warning("%s. The search goes on, and `tuner sync` later sends what is missing.", why)
