"""`tuner train` for a function: one call in this process, with no planner."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tuner.core.decisions import Decision, Outcome
from tuner.core.files import SavedFile
from tuner.core.progress import Progress
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Message
from tuner.record.events import CheckpointSaved, Event
from tuner.runners.base import WorkerContext
from tuner.runners.factory import create_runner
from tuner.runners.reporter import Reporter
from tuner.storage.store import Store


class _Watcher:
    """The link of an attempt that has no planner. It shows each event, and keeps the best and latest checkpoints."""

    decision: Decision | None = None
    at: Progress | None = None
    reporter: Reporter

    def __init__(self, show: Callable[[Event], None], store: Store) -> None:
        self._show = show
        self._store = store
        self._stored: set[SavedFile] = set()

    def send(self, message: Message) -> None:
        if isinstance(message, CheckpointSaved):
            self.delete_all_but_the_best()
            self._stored.add(message.file)
        if isinstance(message, Event):
            self._show(message)

    def ask(self) -> None:
        pass

    def delete_all_but_the_best(self) -> None:
        for file in self._stored - {self.reporter.weights}:
            self._store.delete(file.path)
            self._stored.remove(file)


def call_here(context: WorkerContext, attempt: Attempt, show: Callable[[Event], None]) -> tuple[Outcome, float | None]:
    """Runs the attempt, and returns how it ended and its score. Exceptions propagate."""
    watcher = _Watcher(show, context.store)
    watcher.reporter = Reporter(attempt, context.settings, watcher)
    with contextlib.chdir(context.code.working_folder):
        outcome = create_runner(context).run(attempt, watcher.reporter)
    watcher.delete_all_but_the_best()
    return outcome, watcher.reporter.score
