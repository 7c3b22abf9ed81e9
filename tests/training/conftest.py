from dataclasses import replace

import pytest
import torch

from tuner.core.decisions import Decision
from tuner.core.states import Cause
from tuner.planning.attempts import Attempt, RecordedScore
from tuner.record.events import CheckpointSaved, Evaluated, Event
from tuner.record.ledger.codec import encode_event
from tuner.runners.reporter import Reporter
from tuner.runners.task.attempt import TaskAttempt
from tuner.runners.task.context import TaskContext
from tuner.runners.task.isolation import isolated
from tuner.spec.settings.blocks import Loop, Settings
from tuner.storage.store import LocalStore


class Training:
    """One attempt, run to its end or paused after a given step. It is its own link to a planner."""

    def __init__(self, place, attempt, pause_at=None):
        self.place, self.attempt, self.pause_at, self.events = place, attempt, pause_at, []
        reporter = Reporter(attempt, place.settings, self)
        with isolated(attempt.loop):
            running = TaskAttempt(place, attempt, reporter, is_debugging=True)
            self.trainer, self.artifacts = running.trainer, running.artifacts
            self.outcome = running.run()
        self.task, self.best, self.weights = self.trainer.task, reporter.score, reporter.weights

    @property
    def decision(self):
        return Decision.pause("asked", Cause.INTERRUPTED) if self.trainer.progress.steps == self.pause_at else None

    def send(self, message):
        if isinstance(message, Event):
            self.events.append(message)

    def ask(self):
        pass

    def of(self, kind):
        """The events of a kind, as the ledger would hold them."""
        return [event for event in map(encode_event, self.events) if event["event"] == kind]

    @property
    def recorded(self):
        new = (RecordedScore(event.score, event.at) for event in self.events if isinstance(event, Evaluated))
        return (*self.attempt.recorded, *new)

    @property
    def scores(self):
        return [recorded.score for recorded in self.recorded]

    def resumed(self, pause_at=None, **loop):
        attempt = replace(
            self.attempt,
            id=f"{self.attempt.id}x",
            loop=self.attempt.loop.model_copy(update=loop),
            recorded=self.recorded,
            score=self.best,
            weights=self.weights,
            checkpoint=[event.file for event in self.events if isinstance(event, CheckpointSaved)][-1],
            snapshots=tuple(self.artifacts.snapshots),
        )
        return Training(self.place, attempt, pause_at)


@pytest.fixture
def train(tmp_path):
    def train(task, config=None, pause_at=None, metric="loss", mode="min", device="cpu", seed=7, **loop):
        settings = Settings.model_validate({"objective": {"metric": metric, "mode": mode}})
        place = TaskContext(task, settings, LocalStore(str(tmp_path)), torch.device(device))
        attempt = Attempt(0, config or {}, Loop.model_validate({"length": "2 epochs", "final": "none", **loop}), seed)
        return Training(place, attempt, pause_at)

    return train
