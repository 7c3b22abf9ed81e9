"""TensorBoard's event files, written from the record into `<run>/tensorboard`."""

from __future__ import annotations

import html
import io
import json
import time
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event as BoardEvent
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.pr_curve import metadata as pr_curve
from tensorboard.plugins.text import metadata as text
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from tuner.record.events import TrialCreated
from tuner.storage.store import LocalStore
from tuner.views.trackers.journal import Cursor, Entry, Journal

FOLDER = "tensorboard"
THRESHOLDS = 101
SHOWN_KINDS = ("image", "audio", "curve", "text")


def _histogram(recorded: dict[str, Any]) -> HistogramProto:
    counts = np.array(recorded["counts"], dtype=float)
    edges = np.linspace(recorded["low"], recorded["high"], len(counts) + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    return HistogramProto(
        min=edges[0],
        max=edges[-1],
        num=counts.sum(),
        sum=counts @ middles,
        sum_squares=counts @ middles**2,
        bucket_limit=edges[1:],
        bucket=counts,
    )


def _precision_recall_curve(name: str, recorded: dict[str, Any]) -> Summary.Value:
    """Resamples a curve at thresholds that are spread evenly from 0 to 1, which is what TensorBoard assumes."""
    thresholds = np.array(recorded["thresholds"])
    if thresholds.min() < 0 or thresholds.max() > 1:
        thresholds = (thresholds - thresholds.min()) / (np.ptp(thresholds) or 1)
    indices = np.searchsorted(thresholds, np.linspace(0, 1, THRESHOLDS))
    true_positives = np.append(recorded["true_positives"], 0)[indices]
    false_positives = np.append(recorded["false_positives"], 0)[indices]
    true_negatives = recorded["negatives"] - false_positives
    false_negatives = recorded["positives"] - true_positives
    precision = true_positives / np.maximum(true_positives + false_positives, 1)
    recall = true_positives / max(recorded["positives"], 1)
    rows = np.array([true_positives, false_positives, true_negatives, false_negatives, precision, recall], np.float32)
    metadata = pr_curve.create_summary_metadata(name, "", THRESHOLDS)
    return Summary.Value(tag=name, metadata=metadata, tensor=make_tensor_proto(rows))


def _media(name: str, kind: str, content: bytes) -> Summary.Value:
    if kind == "image":
        import PIL.Image

        width, height = PIL.Image.open(io.BytesIO(content)).size
        return Summary.Value(tag=name, image=Summary.Image(width=width, height=height, encoded_image_string=content))
    if kind == "audio":
        return Summary.Value(tag=name, audio=Summary.Audio(encoded_audio_string=content, content_type="audio/wav"))
    if kind == "curve":
        return _precision_recall_curve(name, json.loads(content))
    verbatim = f"<pre>{html.escape(content.decode(errors='replace'))}</pre>"  # TensorBoard reads text as Markdown
    return Summary.Value(tag=name, metadata=text.create_summary_metadata(name, ""), tensor=make_tensor_proto(verbatim))


def _hyperparameters(event: TrialCreated) -> Summary:
    values: dict[str, Any] = {"trial": event.trial}
    for key, value in event.params.items():
        values[key] = value if isinstance(value, bool | int | float | str) else str(value)
    return hparams_pb(values, start_time_secs=event.time)


class TensorBoardFiles:
    """Writes a folder of event files for each trial. It starts from nothing, so a resume doubles no steps.

    Args:
        journal: The run's entries, which the caller keeps up to date.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._store = journal.store
        self._written: dict[int, Cursor] = {}
        self._started_at = int(time.time())
        for path in self._store.sizes(FOLDER):
            self._store.delete(path)

    def catch_up(self, *, is_last: bool = False) -> None:
        """Writes the journal's new entries."""
        for trial in self._journal.state.all_trials():
            number = trial.number
            start = self._written.get(number, Cursor())
            end = self._journal.end_of(number)
            if start != end:
                self._append(number, start, self._records(self._journal.between(number, start, end)))
                self._written[number] = end

    def _records(self, entries: list[Entry]) -> bytes:
        buffer = io.BytesIO()
        writer = RecordWriter(buffer)
        for entry in entries:
            summary = self._summary(entry)
            if summary.value:
                writer.write(BoardEvent(wall_time=entry.time, step=entry.step, summary=summary).SerializeToString())
        return buffer.getvalue()

    def _summary(self, entry: Entry) -> Summary:
        if isinstance(entry.event, TrialCreated):
            return _hyperparameters(entry.event)
        values = []
        for name, number in self._journal.metrics(entry):
            values.append(Summary.Value(tag=name, simple_value=number))
        for name, histogram in self._journal.histograms(entry):
            values.append(Summary.Value(tag=name, histo=_histogram(histogram)))
        for name, file in self._journal.files(entry):
            if file.kind in SHOWN_KINDS and self._store.size(file.path):
                values.append(_media(name, file.kind, self._store.read(file.path)))
        return Summary(value=values)

    def _append(self, number: int, start: Cursor, records: bytes) -> None:
        path = f"{FOLDER}/trial-{number:04d}/events.out.tfevents.{self._started_at}"
        if isinstance(self._store, LocalStore):
            file = self._store.root / path
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab") as stream:
                stream.write(records)
        elif records:  # an object store cannot append, so each batch of records is a file of its own
            self._store.write(f"{path}.{sum(start):09d}", records)
