"""Runs a sampler's calls one after another, away from the driver's loop whenever that has workers to serve."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
QUICK_SECONDS = 0.02  # the driver waits this long for a call, since asking again would take longer


class Background:
    """A queue of calls. Once one has raised, the later ones are left out, and all of these give None.

    Attributes:
        error: What the first of them raised.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="sampler")  # which starts on first use
        self._latest: list[Future[Any]] = []
        self._busy_since = 0.0

    @property
    def seconds_busy(self) -> float:
        """How long the thread has had calls to make without a break, or 0 if it has none."""
        return 0 if self._is_idle() else time.perf_counter() - self._busy_since

    def run(self, call: Callable[[], T], *, may_wait: bool, is_slow: bool = False) -> Future[T | None]:
        """Starts a call.

        Args:
            call: What to run.
            may_wait: Whether the caller may wait. The call then runs in its thread, where a debugger works.
            is_slow: Whether the call is known to take long, so that waiting a moment for it would be in vain.
        """
        if may_wait:
            self.finish()
            future: Future[T | None] = Future()
            future.set_result(self._guarded(call))
            return future
        was_idle = self._is_idle()
        if was_idle:
            self._busy_since = time.perf_counter()
        future = self._thread.submit(self._giving_way, call)
        self._latest = [future]
        if was_idle and not is_slow:
            wait(self._latest, QUICK_SECONDS)
        return future

    def finish(self) -> None:
        """Returns once every call has ended."""
        wait(self._latest)

    def _is_idle(self) -> bool:
        return all(earlier.done() for earlier in self._latest)

    def _giving_way(self, call: Callable[[], T]) -> T | None:
        """After each read or write, the driver would otherwise wait 5 ms for this thread to give up the interpreter."""
        usual = sys.getswitchinterval()
        sys.setswitchinterval(usual / 10)
        try:
            return self._guarded(call)
        finally:
            sys.setswitchinterval(usual)

    def _guarded(self, call: Callable[[], T]) -> T | None:
        if self.error is None:
            try:
                return call()
            except (Exception, SystemExit) as error:
                self.error = error
        return None
