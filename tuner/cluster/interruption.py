"""Ctrl-C and SIGTERM: the first asks the search to save and stop, and the second leaves at once."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any

from tuner.errors import Interrupted


class Interruption:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Interruption:
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def listen(self) -> None:
        """Call it again after `ray.init`, which takes SIGTERM for itself."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier.setdefault(number, signal.signal(number, self._hear))

    def _hear(self, number: int, _: FrameType | None) -> None:
        if self.signal and number == signal.SIGINT:  # schedulers repeat SIGTERM, and mean no more by it
            raise Interrupted(self.signal)
        self.signal = self.signal or number

    def check(self) -> None:
        if self.signal:
            raise Interrupted(self.signal)
