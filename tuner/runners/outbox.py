"""Keeps an attempt's messages in order while one of its files is being written."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import replace

from tuner.core.files import SavedFile
from tuner.planning.messages import Link, Message
from tuner.record.events import CheckpointSaved, Evaluated


def _with_file(message: Message, file: SavedFile) -> Message:
    if isinstance(message, Evaluated) and message.weights and message.weights.path == file.path:
        return replace(message, weights=file)
    if isinstance(message, CheckpointSaved) and message.file.path == file.path:
        return replace(message, file=file)
    return message


class Outbox:
    """Sends messages at once or, while a save is under way, when it has ended. Only the attempt's thread uses it.

    So the planner never hears of a file that is not whole, nor of a score whose weights are not saved.

    Args:
        link: The line to the planner.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._save: Future[SavedFile] | None = None
        self._held: list[Message] = []

    @property
    def has_save_ended(self) -> bool:
        """Whether there is something to release, and no need to wait for it."""
        return self._save is not None and self._save.done()

    def hold_until(self, save: Future[SavedFile]) -> None:
        """Holds back the messages from now on. The save before it has to be released."""
        assert self._save is None
        self._save = save

    def send(self, message: Message) -> None:
        """Passes the message on, or keeps it for `release`."""
        if self._save is None:
            self._link.send(message)
        else:
            self._held.append(message)

    def release(self) -> SavedFile | None:
        """Waits for the save, if there is one, sends what it has held back, and returns its file.

        If the save has failed, this raises its error and drops the messages. A resume repeats that training.
        """
        if self._save is None:
            return None
        save = self._save
        held = self._held
        self._save = None
        self._held = []
        file = save.result()
        for message in held:
            self._link.send(_with_file(message, file))
        return file
