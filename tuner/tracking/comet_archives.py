"""Comet's offline archives, built from the record. All that reaches Comet goes through one.

An archive's name says which of a trial's events it holds, so the folder alone tells what is still missing. Every
archive of a trial has the same experiment key.
"""

from __future__ import annotations

import hashlib
import io
import json
import logging
import os
import re
import tempfile
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.record.ledger import Event
from tuner.record.storage import Store
from tuner.record.trials import ENDED, TrialRecord
from tuner.record.values import as_json, flattened
from tuner.record.wording import score_text
from tuner.spec.settings import Comet
from tuner.tracking.journal import Journal, position

FOLDER = "comet"
SENT = ".sent"
NOTIFICATIONS = "notifications.json"
_NAME = re.compile(rf"{FOLDER}/trial-(\d+)-e(\d+)-(\d+)-l(\d+)-(\d+)\.zip(\.sent)?")
_NOTHING_AUTOMATIC = (
    *("log_code", "log_graph", "parse_args", "log_git_metadata", "log_git_patch", "log_env_details", "log_env_gpu"),
    *("log_env_host", "log_env_cpu", "log_env_network", "log_env_disk", "auto_param_logging", "auto_metric_logging"),
    *("auto_log_co2", "auto_output_logging"),
)
Counts = tuple[int, int]  # of a trial's events, and of its entries in the training log


def import_comet() -> Any:
    """Without crash reports, cloud probes, a banner, or patches to other libraries."""
    os.environ.update(COMET_ERROR_TRACKING_ENABLE="0", COMET_AUTO_LOG_ENV_DETAILS="0", COMET_DISABLE_AUTO_LOGGING="1")
    os.environ.update(COMET_DISABLE_ANNOUNCEMENT="1", COMET_LOGGING_CONSOLE="CRITICAL")
    import comet_ml

    logging.getLogger("comet_ml").setLevel(logging.WARNING)
    return comet_ml


@dataclass(frozen=True, order=True)
class Part:
    trial: int
    start: Counts
    end: Counts
    is_sent: bool = False

    @property
    def path(self) -> str:
        return f"{FOLDER}/trial-{self.trial:04d}-e{self.start[0]}-{self.end[0]}-l{self.start[1]}-{self.end[1]}.zip"


def parts_in(store: Store) -> list[Part]:
    found: dict[str, Part] = {}
    for path in sorted(store.sizes(FOLDER)):  # a mark sorts after its archive, and so replaces it
        if match := _NAME.fullmatch(path):
            trial, first, last, first_log, last_log = map(int, match.groups()[:5])
            part = Part(trial, (first, first_log), (last, last_log), bool(match[6]))
            found[part.path] = part
    return sorted(found.values())


def _is_over(trial: TrialRecord) -> bool:
    awaits_final = trial.origin["loop"]["final"] == "all" and any(
        each.weights and not each.final for each in trial.repeats
    )
    return trial.state in ENDED and not awaits_final


class CometArchives:
    def __init__(self, journal: Journal, name: str, run_id: str, settings: Comet) -> None:
        self.journal, self.store = journal, journal.store
        self.name, self.run_id, self.settings = name, run_id, settings
        self._covered: dict[int, Counts] = defaultdict(lambda: (0, 0))
        for part in parts_in(self.store):
            is_next = part.start == self._covered[part.trial]
            if part.is_sent or (is_next and zipfile.is_zipfile(io.BytesIO(self.store.read(part.path)))):
                self._covered[part.trial] = part.end
            else:
                self.store.delete(part.path)

    def missing(self, *, unfinished_too: bool) -> list[Part]:
        """The leader counts as unfinished, since the end of the search may be its to tell."""
        parts, winner = [], self.journal.state.winner()
        for number, trial in self.journal.state.trials.items():
            start = self._covered[number]
            end = max(start[0], len(self.journal.events[number])), max(start[1], len(self.journal.logs[number]))
            if end != start and (unfinished_too or (_is_over(trial) and trial is not winner)):
                parts.append(Part(number, start, end))
        return parts

    def build(self, part: Part) -> None:
        comet, journal = import_comet(), self.journal
        trial = journal.state.trials[part.trial]
        events = (
            journal.events[part.trial][part.start[0] : part.end[0]]
            + journal.logs[part.trial][part.start[1] : part.end[1]]
        )
        with tempfile.TemporaryDirectory() as folder:
            experiment = comet.start(
                online=False,
                mode="get_or_create",
                experiment_key=hashlib.sha1(f"{self.run_id} {trial.number}".encode()).hexdigest(),
                project=self.settings.project or comet.config.get_config("comet.project_name") or self.name,
                workspace=self.settings.workspace,
                experiment_config=comet.ExperimentConfig(
                    offline_directory=folder, display_summary_level=0, **dict.fromkeys(_NOTHING_AUTOMATIC, False)
                ),
            )
            experiment.streamer.queue_timeout = 0.02  # ending waits one of these out, and it is a second by default
            try:
                for event in sorted(events, key=lambda event: event["time"]):
                    self._log(experiment, trial, event)
            finally:
                experiment.end()
            (archive,) = Path(folder).glob("*.zip")
            with zipfile.ZipFile(archive, "a") as zipped:  # Comet itself drops notifications while offline
                zipped.writestr(
                    NOTIFICATIONS, json.dumps([note for event in events for note in self._notes(trial, event)])
                )
            self.store.write(part.path, archive.read_bytes())
        self._covered[part.trial] = part.end

    def _notes(self, trial: TrialRecord, event: Event) -> list[dict[str, Any]]:
        is_search_end = event["event"] == "end" and self.settings.notify != "none"
        is_trial_end = event["event"] == "state" and event["state"] in ENDED and self.settings.notify == "trial"
        if not (is_search_end or is_trial_end):
            return []
        title = f"{self.name} {event['state']}" if is_search_end else f"{self.name}: {trial.label} {event['state']}"
        data = {"trial": trial.number, "reason": event.get("reason"), "score": score_text(event["score"])}
        return [{"title": title, "status": event["state"], "name": f"{self.name}: {trial.label}", "data": data}]

    def _log(self, experiment: Any, trial: TrialRecord, event: Event) -> None:
        journal, kind, at = self.journal, event["event"], position(event)
        step, epoch = int(at["examples"] or at["steps"]), int(at["epochs"])
        if kind == "trial":
            experiment.set_name(f"{self.name}: {trial.label}")
            experiment.add_tags([self.name, f"trial-{trial.number}", *filter(None, [trial.name])])
            config = {
                **journal.state.config(trial),
                "loop": {key: value for key, value in event["loop"].items() if value},
            }
            experiment.log_parameters(flattened(as_json(config | journal.state.config(trial))))
            experiment.log_others({"search": self.name, "trial": trial.number, "seed": event["seeds"][0]})
        elif kind == "model":
            experiment.log_other("trainable_parameters", event["parameters"])
        elif kind == "state":
            experiment.log_others({"state": event["state"], "reason": event.get("reason") or event["state"]})
            if event["state"] in ENDED and event["score"] is not None:
                experiment.log_metric("score", event["score"], step=step, epoch=epoch)
            if event.get("traceback"):
                experiment.log_text(event["traceback"], step=step, metadata={"name": "traceback"})
        elif kind == "end" and event["state"] == "completed" and event["weights"]:
            experiment.add_tag("best")
            self._log_weights(experiment, trial, event)
        for name, value in journal.named(event, "metrics"):
            experiment.log_metric(name, value, step=step, epoch=epoch)
        for name, file in journal.named(event, "files"):
            if self.store.size(file["path"]):
                self._log_file(experiment, name, file, step)

    def _log_weights(self, experiment: Any, trial: TrialRecord, event: Event) -> None:
        path = event["weights"]["path"]
        ends = (each for each in self.journal.events[trial.number] if each["event"] == "end")
        first = next(each for each in ends if each["state"] == "completed" and each["weights"] == event["weights"])
        if self.settings.upload_weights and first is event and self.store.size(path):
            with self.store.reading(path) as file:
                experiment.log_model(self.name, str(file), file_name="weights.pt")

    def _log_file(self, experiment: Any, name: str, file: dict[str, str], step: int) -> None:
        with self.store.reading(file["path"]) as local:
            if file["kind"] == "image":
                experiment.log_image(str(local), name=name, step=step)
            elif file["kind"] == "audio":
                experiment.log_audio(str(local), file_name=local.name, step=step)
            elif file["kind"] == "text":
                experiment.log_text(local.read_text("utf-8", "replace"), step=step, metadata={"name": name})
            else:
                experiment.log_asset(str(local), file_name=local.name, step=step)
