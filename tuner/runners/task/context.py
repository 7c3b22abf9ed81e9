"""Makes the trainer for an attempt."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from tuner.core.files import SharedFile
from tuner.planning.attempts import Attempt
from tuner.secrets.placeholders import reveal
from tuner.spec.settings.blocks import Settings
from tuner.storage.store import Store
from tuner.training.interfaces import TrainerCallback, TrainerConfig, TrialFiles
from tuner.training.ranks import Ranks
from tuner.training.task import Task
from tuner.training.trainer import Trainer


@dataclass
class TaskContext:
    """What stays the same from one attempt at a `Task` to the next on a worker."""

    task_class: type[Task]
    settings: Settings
    store: Store
    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    cache: dict[Hashable, Any] = field(default_factory=dict)
    shares_frozen_tensors: bool = False  # in a run, whose driver deletes the shared files that are no longer needed
    intact_shared_files: set[SharedFile] = field(default_factory=set)  # that this worker has written or read through
    while_caching: Callable[[], AbstractContextManager[None]] = nullcontext  # entered while `trial.cached` works

    def trainer_for(
        self, attempt: Attempt, files: TrialFiles, callback: TrainerCallback | None = None, **options: Any
    ) -> Trainer:
        """Returns a trainer that is not set up yet. `options` are further fields of its `TrainerConfig`."""
        folds = self.settings.repeats.folds
        config = TrainerConfig(
            config=reveal(attempt.config),
            loop=attempt.loop,
            objective=self.settings.objective,
            seed=attempt.seed,
            number=attempt.number,
            fold=attempt.repeat if folds else 0,
            folds=folds or 1,
            while_caching=self.while_caching,
            **options,
        )
        return Trainer(
            self.task_class,
            config,
            files=files,
            device=self.device,
            ranks=self.ranks,
            cache=self.cache,
            callback=callback,
        )
