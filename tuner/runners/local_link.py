"""The link of `tuner train`'s one attempt, which runs in this process and has no planner."""

from __future__ import annotations

from collections.abc import Callable

from tuner.core.decisions import Decision
from tuner.core.progress import Progress
from tuner.core.states import Cause
from tuner.planning.messages import Answer, Message, Question
from tuner.record.events import CheckpointSaved, Evaluated, Event
from tuner.runners.resume.state import SUFFIX
from tuner.storage.store import Store


class LocalLink:
    """The link of an attempt that has no planner. It shows each event, and keeps the best and the latest files.

    With `pauses_at`, it pauses the attempt at the checkpoint of that position.
    """

    decision: Decision | None = None
    at: Progress | None = None

    def __init__(self, show: Callable[[Event], None], store: Store, pauses_at: Progress | None = None) -> None:
        self._pauses_at = pauses_at
        self._show = show
        self._store = store
        self._latest: dict[type, str] = {}  # the path of the weights and that of the checkpoint, which may be one

    def send(self, message: Message) -> None:
        match message:
            case Evaluated(weights=file) | CheckpointSaved(file=file) if file:
                earlier = self._latest.get(type(message))
                self._latest[type(message)] = file.path
                self._delete_if_unused(earlier)
        if isinstance(message, CheckpointSaved) and self._pauses_at and message.at.epochs >= self._pauses_at.epochs:
            self.decision = Decision.pause("the next stage of its schedule follows", Cause.RUNG)
        if isinstance(message, Event):
            self._show(message)

    def ask(self) -> None:
        pass

    def query(self, question: Question) -> Answer:
        return Answer()

    def delete_checkpoint(self) -> None:
        """Deletes the latest checkpoint, unless it is also the best model."""
        self._delete_if_unused(self._latest.pop(CheckpointSaved, None))

    def _delete_if_unused(self, path: str | None) -> None:
        if path and path not in self._latest.values():
            self._store.delete(path)
            self._store.delete(path + SUFFIX)
