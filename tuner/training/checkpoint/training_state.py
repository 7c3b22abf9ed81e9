"""What is saved of a trainer: the weights that an evaluation sees, and the checkpoint that a resume needs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tuner.core.seeds import derived_seed
from tuner.training.counters import Counters
from tuner.training.data.stream import BatchStream
from tuner.training.epoch_hook import EpochHook
from tuner.training.intervals import IntervalTriggers
from tuner.training.optim.update import Updater
from tuner.training.randomness import random_state, restore_random_state, seed_everything
from tuner.training.ranks import Ranks
from tuner.training.state.modes import TaskModes, evaluation_weights, set_optimizer_modes
from tuner.training.state.optimizers import groups_added_again
from tuner.training.state.registry import StateRegistry
from tuner.training.state.serializer import StateSerializer
from tuner.training.training_log import TrainingLog


class ModelWeights:
    """Reads and replaces a task's weights.

    Args:
        registry: The task's state.
        serializer: Saves and restores that.
        modes: The task's train and eval modes.
        rank: Which of the trial's ranks this is.
    """

    def __init__(self, registry: StateRegistry, serializer: StateSerializer, modes: TaskModes, rank: int) -> None:
        self._registry = registry
        self._serializer = serializer
        self._modes = modes
        self._rank = rank

    def state_dict(self) -> dict[str, Any]:
        """Returns the weights. Their tensors may be the task's own, and not copies."""
        with evaluation_weights(self._registry.optimizers) as are_temporary:
            saved = self._serializer.save(weights_only=True)
            if are_temporary:
                return copy.deepcopy(saved)
            return saved

    def load_state_dict(self, saved: dict[str, Any], *, undoes_all: bool = True) -> None:
        """Makes the task the model that `state_dict` gave. For `undoes_all`, see `StateSerializer.restore`."""
        set_optimizer_modes(self._registry.optimizers, training=False)  # saved weights are the averaged ones already
        self._serializer.restore(saved, undoes_all=undoes_all, rank=self._rank)
        if not self._modes.is_training():
            self._modes.eval()  # for the modules that the weights have brought

    def visit(self, snapshots: Iterable[dict[str, Any]]) -> Iterator[int]:
        """Loads each snapshot in turn and yields its index, and at the end loads what the task held before."""
        own = copy.deepcopy(self.state_dict())
        try:
            with self._registry.keeping_structure():
                for index, snapshot in enumerate(snapshots):
                    self.load_state_dict(snapshot, undoes_all=False)
                    yield index
        finally:
            self.load_state_dict(own, undoes_all=False)


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """The parts of a trainer that have state, and the order in which they are restored."""

    registry: StateRegistry
    serializer: StateSerializer
    stream: BatchStream
    epoch_hook: EpochHook
    updater: Updater
    log: TrainingLog
    counters: Counters
    triggers: IntervalTriggers
    ranks: Ranks
    seed: int

    def state_dict(self) -> dict[str, Any]:
        """Returns the state, whose tensors are the task's own and not copies. Every rank has to call this."""
        updater = self.updater.state_dict()
        # `trial.update` starts from zero, but a step that is written by hand may add up gradients over several steps.
        steps_by_hand = not updater["applied"] and not updater["skipped"]
        task_state = self.serializer.save(with_gradients=steps_by_hand)
        of_this_rank = {
            "random": random_state(),
            "feed": self.stream.state_dict(),
            "generators": self.registry.generator_states(),
            "tensors": self.serializer.own_tensors(self.ranks),
        }
        counters = self.counters
        return {
            **task_state,
            "ranks": self.ranks.gather(of_this_rank),
            "counters": {"steps": counters.steps, "seconds": counters.seconds, "_gates": dict(self.triggers.by_call)},
            "loop": {"evaluations": counters.evaluations, "snapshots": counters.snapshots},
            "updater": updater,
            "log": self.log.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restores a task that has been set up. It may have more or fewer ranks than the one that was saved."""
        rank = self.ranks.rank
        of_this_rank = saved["ranks"][rank % len(saved["ranks"])]
        self._load_counters(saved)
        self.updater.load_state_dict(saved["updater"])

        # `start_epoch` may run again here. It needs the saved state, and what it changes a second time is undone.
        runs_start_epoch = self.epoch_hook.is_overridden()
        self.serializer.restore(saved, is_whole=not runs_start_epoch, rank=rank)
        with groups_added_again(self.registry.optimizers):
            self.stream.load_state_dict(of_this_rank["feed"])
        if runs_start_epoch:
            self.serializer.restore(saved, rank=rank)
            self._load_counters(saved)

        self.serializer.outer_values.restore(saved["outer_values"])  # the stream has put them back to its epoch's start
        self.registry.load_states(of_this_rank["generators"])
        self.serializer.load_own_tensors(of_this_rank["tensors"])
        self.log.load_state_dict(saved["log"])
        restore_random_state(of_this_rank["random"])
        if rank >= len(saved["ranks"]):
            seed_everything(derived_seed(self.seed, "rank", rank, self.counters.steps))

    def _load_counters(self, saved: dict[str, Any]) -> None:
        self.counters.steps = saved["counters"]["steps"]
        self.counters.seconds = saved["counters"]["seconds"]
        self.counters.evaluations = saved["loop"]["evaluations"]
        self.counters.snapshots = saved["loop"]["snapshots"]
        self.triggers.by_call = dict(saved["counters"]["_gates"])
