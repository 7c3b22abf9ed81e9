"""Builds the components of a trainer around a task, and hands each what it needs."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch

from tuner.training.cache import TrialCache, resident_tensors_in
from tuner.training.checkpoint.training_state import ModelWeights, TrainingState
from tuner.training.checkpoint.warm_start import WarmStarter
from tuner.training.counters import Counters, Requests
from tuner.training.cuda_graph.graphed_step import RECORDERS, GraphedStep
from tuner.training.data.batches import Drawn
from tuner.training.data.factory import LoaderFactory
from tuner.training.data.stream import BatchStream, total_steps
from tuner.training.epoch_hook import EpochHook
from tuner.training.evaluation.default import DefaultEvaluation
from tuner.training.evaluation.evaluator import Evaluator
from tuner.training.interfaces import TrainerConfig, TrialFiles
from tuner.training.intervals import IntervalTriggers
from tuner.training.optim.optimization import Optimization
from tuner.training.optim.scheduler_stepper import SchedulerStepper
from tuner.training.optim.update import Updater
from tuner.training.precision import ModulePreparer, autocast
from tuner.training.randomness import seed_everything
from tuner.training.ranks import Ranks
from tuner.training.state.modes import TaskModes
from tuner.training.state.registry import StateRegistry
from tuner.training.state.serializer import StateSerializer
from tuner.training.task import Task, overrides
from tuner.training.training_log import TrainingLog
from tuner.training.trial import Trial


class TrainerComponents:
    """A new task, its `trial`, and the components behind that. None imports `Task`: each gets the hooks that it calls.

    The arguments are those of `Trainer`.
    """

    def __init__(
        self,
        task_class: type[Task],
        config: TrainerConfig,
        *,
        files: TrialFiles,
        device: torch.device,
        ranks: Ranks,
        cache: dict[Hashable, Any],
    ) -> None:
        self._config = config
        loop = config.loop
        task = _new_task(task_class, config.seed, device)
        self.task = task

        self.counters = Counters(loop.length)
        self.requests = Requests()
        self.stepper = SchedulerStepper(config.objective.mode)
        self.registry = StateRegistry(task, self.stepper.by_cadence)
        self.cache = TrialCache(cache, self.registry, config.while_caching)
        self.serializer = StateSerializer(task, self.registry, device)
        self.modes = TaskModes(task, self.registry)
        self.weights = ModelWeights(self.registry, self.serializer, self.modes, ranks.rank)
        self.warm_starter = WarmStarter(self.registry, files.read_winner)
        self.log = TrainingLog(self.registry, has_histograms=loop.histograms)
        triggers = IntervalTriggers(self.modes.is_training)

        self.loaders = LoaderFactory(
            seed=config.seed,
            ranks=ranks,
            device=device,
            resident=resident_tensors_in(cache),
            counters=self.counters,
            is_training=self.modes.is_training,
            made=self.registry.loaders,
        )
        epoch_hook = EpochHook(
            start_epoch=self._start_epoch,
            is_overridden=partial(overrides, task, "start_epoch"),
            registry=self.registry,
            serializer=self.serializer,
            counters=self.counters,
            triggers=triggers,
        )
        self.stream = BatchStream(
            train_data=lambda: task.train_data,
            size_of=partial(_size_of, task),
            starter=epoch_hook,
            counters=self.counters,
            ranks=ranks,
            accumulate=loop.accumulate,
            usage=config.usage,
        )

        self.updater = Updater(loop=loop, device=device, ranks=ranks, registry=self.registry, log=self.log.add_number)
        self.optimization = Optimization(
            registry=self.registry,
            stepper=self.stepper,
            updater=self.updater,
            stream=self.stream,
            counters=self.counters,
            requests=self.requests,
            ranks=ranks,
            count=lambda batch: task.count(batch),
            warm_start=self.warm_starter.load,
        )

        self.graph: GraphedStep | None = None
        if loop.graph and device.type in RECORDERS:
            self.graph = GraphedStep(task, device=device, optimization=self.optimization, serializer=self.serializer)

        self.evaluator = Evaluator(
            evaluate=lambda: task.evaluate(self.trial),
            metric=config.objective.metric,
            seed=config.seed,
            registry=self.registry,
            modes=self.modes,
            loaders=self.loaders,
            ranks=ranks,
        )
        default_evaluation = DefaultEvaluation(
            size_of=partial(_size_of, task),
            repeated_batches=lambda: self.stream.repeated_batches,
            autocast=partial(autocast, loop, device),
            loaders=self.loaders,
            registry=self.registry,
            ranks=ranks,
        )

        self.training_state = TrainingState(
            registry=self.registry,
            serializer=self.serializer,
            stream=self.stream,
            epoch_hook=epoch_hook,
            updater=self.updater,
            log=self.log,
            counters=self.counters,
            triggers=triggers,
            ranks=ranks,
            seed=config.seed,
        )

        modules = ModulePreparer(
            loop=loop, device=device, ranks=ranks, modes=self.modes, cache=self.cache, may_compile=not config.is_loading
        )
        self.trial: Trial = Trial(
            config,
            device=device,
            ranks=ranks,
            files=files,
            counters=self.counters,
            requests=self.requests,
            triggers=triggers,
            cache=self.cache,
            modules=modules,
            loaders=self.loaders,
            optimization=self.optimization,
            weights=self.weights,
            total_steps=self.total_steps,
            log=self._log,
            evaluate_loss=default_evaluation.run,
        )
        task.trial = self.trial
        # A schedule that the task makes after setup is saved with references to the last two.
        self.serializer.anchors.update(trial=self.trial, counters=self.counters, requests=self.requests)

    def total_steps(self) -> int:
        """Returns the number of steps in the full length, or raises `TaskError` if that cannot be known."""
        if self._config.total_steps:
            return self._config.total_steps
        return total_steps(self._config.loop, self.stream, has_custom_count=overrides(self.task, "count"))

    def _start_epoch(self) -> None:
        with self.loaders.during("epoch", self.counters.epochs):
            self.task.start_epoch(self.trial)
        self.registry.discover()
        self.modes.keep_frozen_in_eval_mode()
        if self.graph:
            self.graph.review("start_epoch")

    def _log(self, name: str, value: Any) -> None:
        if self.task.training:
            self.log.add(name, value)
        else:
            self.evaluator.logged[name] = value


def _new_task(task_class: type[Task], seed: int, device: torch.device) -> Task:
    if device.type == "cuda":
        torch.cuda.init()  # so that its generator is seeded with the others
    seed_everything(seed)
    task = task_class()
    if "state" in vars(task):
        task.state = task.state.copy()
    else:
        task.state = copy.deepcopy(getattr(task, "state", {}))  # the class's is every trial's start
    return task


def _size_of(task: Task, drawn: Drawn) -> int:
    if drawn.size and overrides(task, "count"):
        return int(task.count(drawn.batch))
    return drawn.size
