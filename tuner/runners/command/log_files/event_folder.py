"""Follows the TensorBoard event files of one folder, which together are one run."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.tensorflow_stub import errors
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New
from tensorboard.util.tensor_util import make_ndarray

from tuner.runners.command.inbox import SAME_STEP_SECONDS, Message

EVENTS_AT_ONCE = 1000
MAX_DELAY_SECONDS = 600  # well beyond the two minutes for which writers hold events back


def _shortest(number: np.generic) -> float:
    """Returns 0.9 for the float32 nearest to it, and not 0.8999999761."""
    return float(str(number))


def _scalar(value: Summary.Value) -> float | None:
    if value.HasField("simple_value"):
        return _shortest(np.float32(value.simple_value))
    if not value.HasField("tensor") or value.metadata.plugin_data.plugin_name not in ("scalars", ""):
        return None
    array = make_ndarray(value.tensor)
    if array.size != 1 or array.dtype.kind not in "fiu":
        return None
    return _shortest(array.flat[0])


def _numbers_in_name(path: str) -> list[int]:
    """Orders event files, whose names hold their time first and their writer's count last."""
    return [int(digits) for digits in re.findall(r"[0-9]+", os.path.basename(path))]


class _EventFile:
    """Reads events with the record reader of TensorBoard's loader, which itself would import TensorFlow if it could."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._records = PyRecordReader_New(path)
        self._size_read = 0

    def new_events(self) -> Iterator[Event]:
        with suppress(OSError, DecodeError):
            size = os.lstat(self._path).st_size
            try:
                while size != self._size_read:
                    self._records.GetNext()
                    yield Event.FromString(self._records.record())
            except errors.OpError:  # the end, or a half-written record that is read again once the file has grown
                self._size_read = size


class EventFolder:
    """Reads a folder's new scalars, and joins those of one step.

    Args:
        source: The source of its messages.
        context: The folder as users see it.
        names: Collects its tags.

    Attributes:
        is_behind: Whether there is more to read at once.
        tags: The tags that it has given.
        is_hparams_table: Whether it holds only the hyperparameters and one row of results, as from `add_hparams`.
    """

    is_log = True

    def __init__(self, source: str, context: str, names: dict[str, None]) -> None:
        self._source = source
        self._context = context
        self._names = names
        self._files: dict[str, _EventFile] = {}
        self._step = 0
        self._scalars: dict[str, float] = {}
        self._given_at: dict[str, float] = {}  # by tag
        self._due_at = 0.0
        self.is_behind = False
        self.tags: set[str] = set()
        self.is_hparams_table = False

    def __contains__(self, path: str) -> bool:
        return path in self._files

    def add_file(self, path: str) -> None:
        """Follows this file too, if it is new."""
        if path not in self._files:
            with suppress(errors.NotFoundError):
                self._files[path] = _EventFile(path)

    def read(self) -> list[Message]:
        """Returns the steps that are complete among the next events."""
        in_order = sorted(self._files, key=_numbers_in_name)
        unread = itertools.chain.from_iterable(self._files[path].new_events() for path in in_order)
        events = list(itertools.islice(unread, EVENTS_AT_ONCE))
        self.is_behind = len(events) == EVENTS_AT_ONCE
        messages = []
        for event in events:
            for value in event.summary.value:
                messages += self._add(event.step, value)
                self._given_at[value.tag] = event.wall_time
        if not self.is_behind and not self.is_hparams_table and time.monotonic() >= self._due_at:
            messages += self.finish()
        return messages

    def finish(self) -> list[Message]:
        """Returns the latest step without waiting for more of its scalars."""
        scalars = self._scalars
        self._scalars = {}
        if not scalars:
            return []
        self.tags.update(scalars)
        given_at = max(self._given_at[tag] for tag in scalars)
        is_plausible = 0 <= time.time() - given_at < MAX_DELAY_SECONDS  # a script may set any time
        message = Message(self._source, scalars, step=self._step, context=self._context)
        return [replace(message, given_at=given_at) if is_plausible else message]

    def _add(self, step: int, value: Summary.Value) -> list[Message]:
        if value.tag == "_hparams_/experiment" and self._step == 0:
            self._scalars = {}  # Lightning writes a placeholder for each of the table's metrics just before this
        elif value.tag == "_hparams_/session_end_info":
            self.is_hparams_table = not self.tags and not self._scalars
        number = _scalar(value)
        if number is None:
            return []
        messages = []
        if self._scalars and (step != self._step or value.tag in self._scalars):
            self.is_hparams_table = False
            messages = self.finish()
        self._step = step
        self._scalars[value.tag] = number
        self._names[value.tag] = None
        self._due_at = time.monotonic() + SAME_STEP_SECONDS
        return messages
