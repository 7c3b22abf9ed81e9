"""Runs a sampler's calls one after another, away from the driver's loop whenever that has workers to serve."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
QUICK_SECONDS = 0.02  # the driver waits this long for any call, since asking again would take longer


class Background:
    """A queue of calls. Once one has raised, the later ones are left out, and all of these give None.

    Attributes:
        error: What the first of them raised.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="sampler")  # which starts on first use
        self._latest: list[Future[Any]] = []

    def run(self, call: Callable[[], T], *, may_wait: bool) -> Future[T | None]:
        """Starts a call. If the caller may wait, it runs in the caller's thread, where a debugger works."""
        if may_wait:
            self.finish()
            future: Future[T | None] = Future()
            future.set_result(self._guarded(call))
            return future
        is_idle = all(earlier.done() for earlier in self._latest)
        future = self._thread.submit(self._guarded, call)
        self._latest = [future]
        if is_idle:
            wait(self._latest, QUICK_SECONDS)
        return future

    def finish(self) -> None:
        """Returns once every call has ended."""
        wait(self._latest)

    def _guarded(self, call: Callable[[], T]) -> T | None:
        if self.error is None:
            try:
                return call()
            except (Exception, SystemExit) as error:
                self.error = error
        return None
