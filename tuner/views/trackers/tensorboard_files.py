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

from tuner.record.events import StateChanged, TrialCreated
from tuner.record.run import Run
from tuner.storage.store import LocalStore
from tuner.views.model.trials import TrialDetails
from tuner.views.trackers.base import Tracker
from tuner.views.trackers.journal import Batch, Entry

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


def _hyperparameters(trial: TrialDetails) -> Summary:
    values: dict[str, Any] = {"trial": trial.row.number}
    for key, value in trial.row.params.items():
        values[key] = value if isinstance(value, bool | int | float | str) else str(value)
    return hparams_pb(values, start_time_secs=trial.created_at)


class TensorBoardFiles(Tracker):
    """Writes a folder of event files for each trial. It starts from nothing, so a resume doubles no steps."""

    def __init__(self, run: Run, settings: Any) -> None:
        super().__init__(run, settings)
        self._store = run.store
        self._started_at = int(time.time())
        for path in self._store.sizes(FOLDER):
            self._store.delete(path)

    def deliver(self, trial: TrialDetails, batch: Batch) -> None:
        records = io.BytesIO()
        writer = RecordWriter(records)
        for entry in self.journal.entries(batch):
            summary = _hyperparameters(trial) if self._gives_params(entry) else self._summary(entry)
            if summary.value:
                writer.write(BoardEvent(wall_time=entry.time, step=entry.step, summary=summary).SerializeToString())
        self._append(batch, records.getvalue())

    def _gives_params(self, entry: Entry) -> bool:
        """TensorBoard takes a trial's values once, and an Optuna objective has them all only at its end."""
        if self.journal.state.has_optuna_objective:
            return isinstance(entry.event, StateChanged) and entry.event.state.is_finished
        return isinstance(entry.event, TrialCreated)

    def _summary(self, entry: Entry) -> Summary:
        values = []
        for name, number in self.journal.metrics(entry):
            values.append(Summary.Value(tag=name, simple_value=number))
        for name, histogram in self.journal.histograms(entry):
            values.append(Summary.Value(tag=name, histo=_histogram(histogram)))
        for name, file in self.journal.files(entry):
            if file.kind in SHOWN_KINDS and self._store.size(file.path):
                values.append(_media(name, file.kind, self._store.read(file.path)))
        return Summary(value=values)

    def _append(self, batch: Batch, records: bytes) -> None:
        path = f"{FOLDER}/trial-{batch.trial:04d}/events.out.tfevents.{self._started_at}"
        if isinstance(self._store, LocalStore):
            file = self._store.root / path
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab") as stream:
                stream.write(records)
        elif records:  # an object store cannot append, so each batch of records is a file of its own
            self._store.write(f"{path}.{sum(batch.start):09d}", records)
