"""What each of a trial's entries adds to its Comet experiment."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from tuner.core.files import MediaFile, SavedFile
from tuner.core.states import SearchState
from tuner.record.events import ModelBuilt, SearchEnded, StateChanged, TrialCreated
from tuner.record.retention.shared_files import missing_part
from tuner.record.values import as_json, flattened
from tuner.spec.settings.blocks import Comet
from tuner.views.model.trials import TrialDetails
from tuner.views.trackers.comet.archive_files import BEST_TAG
from tuner.views.trackers.journal import Entry, Journal


def _completes_the_search(entry: Entry) -> bool:
    return isinstance(entry.event, SearchEnded) and entry.event.state is SearchState.COMPLETED


class ExperimentWriter:
    """Logs one trial's entries to an experiment.

    Args:
        experiment: What `comet_ml.start` returned.
        journal: The run's entries.
        trial: The trial that the experiment stands for.
        search: The run's name.
        settings: The search file's `tracking.comet`.
    """

    def __init__(self, experiment: Any, journal: Journal, trial: TrialDetails, search: str, settings: Comet) -> None:
        self._experiment = experiment
        self._journal = journal
        self._store = journal.store
        self._trial = trial
        self._search = search
        self._settings = settings

    def log(self, entry: Entry) -> None:
        """Logs an entry, with the examples seen so far as its step."""
        step = int(entry.at.examples) or entry.step
        epoch = int(entry.at.epochs)
        match event := entry.event:
            case TrialCreated():
                self._log_config()
            case ModelBuilt():
                self._experiment.log_other("trainable_parameters", event.parameters)
            case StateChanged():
                if self._journal.state.has_optuna_objective:  # which had no values yet when it was created
                    self._log_config()
                self._experiment.log_others({"state": str(event.state), "reason": event.reason or str(event.state)})
                if event.state.is_finished and entry.score is not None:
                    self._experiment.log_metric("score", entry.score, step=step, epoch=epoch)
                if event.traceback:
                    self._experiment.log_text(event.traceback, step=step, metadata={"name": "traceback"})
            case SearchEnded(state=SearchState.COMPLETED):
                if entry is self._journal.last_ending:
                    self._experiment.add_tag(BEST_TAG)
                if self._settings.upload_weights:
                    self._log_weights(entry)
        for name, value in self._journal.metrics(entry):
            self._experiment.log_metric(name, value, step=step, epoch=epoch)
        for name, file in self._journal.files(entry):
            if self._store.size(file.path):
                self._log_file(name, file, step)

    def _log_config(self) -> None:
        trial = self._trial.row
        tags = [self._search, f"trial-{trial.number}"]
        if trial.name:
            tags.append(trial.name)
        config = self._journal.config(self._trial.config, self._trial.loop, trial.params)
        self._experiment.set_name(f"{self._search}: {trial.label}")
        self._experiment.add_tags(tags)
        self._experiment.log_parameters(flattened(as_json(config)))
        seed = self._trial.repeats[0].seed
        self._experiment.log_others({"search": self._search, "trial": trial.number, "seed": seed})

    def _log_weights(self, ending: Entry) -> None:
        """Logs the winner's weights, unless an earlier end of the search has."""
        if ending.weights is None or missing_part(self._store, ending.weights.saved):
            return
        earlier = takewhile(lambda entry: entry is not ending, self._journal.events[self._trial.row.number])
        if any(_completes_the_search(entry) and entry.weights == ending.weights for entry in earlier):
            return
        with self._standing_alone(ending.weights.saved) as file:
            self._experiment.log_model(self._search, str(file), file_name=f"weights{file.suffix}")

    @contextmanager
    def _standing_alone(self, weights: SavedFile) -> Iterator[Path]:
        """Yields a local file with the weights, frozen tensors and all."""
        if not weights.shared:
            with self._store.reading(weights.path) as file:
                yield file
            return
        from tuner.runners.task.artifacts import copy_whole  # only a Task shares tensors, so torch is installed

        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "weights.pt")
            copy_whole(self._store, weights, file)
            yield file

    def _log_file(self, name: str, file: MediaFile, step: int) -> None:
        with self._store.reading(file.path) as local:
            if file.kind == "image":
                self._experiment.log_image(str(local), name=name, step=step)
            elif file.kind == "audio":
                self._experiment.log_audio(str(local), file_name=local.name, step=step)
            elif file.kind == "text":
                self._experiment.log_text(local.read_text("utf-8", "replace"), step=step, metadata={"name": name})
            else:
                self._experiment.log_asset(str(local), file_name=local.name, step=step)
