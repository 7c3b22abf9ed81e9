"""Runs a task's `evaluate` in such a way that it never changes training."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from tuner.core.seeds import derived_seed
from tuner.errors import TaskError, missing_metric
from tuner.training.data.factory import LoaderFactory
from tuner.training.evaluation.media import as_number, flattened_results
from tuner.training.interfaces import Metrics
from tuner.training.randomness import seeded
from tuner.training.ranks import Ranks
from tuner.training.state.modes import TaskModes, evaluation_weights
from tuner.training.state.registry import StateRegistry


class Evaluator:
    """Gives an evaluation eval mode, no gradients and random numbers of its own.

    Args:
        evaluate: Calls the task's `evaluate`.
        metric: The name of the objective.
        seed: The trial's seed.
        registry: The task's state.
        modes: The task's train and eval modes.
        loaders: Seeds the loaders that an evaluation makes.
        ranks: The trial's ranks, all of which evaluate.
    """

    def __init__(
        self,
        *,
        evaluate: Callable[[], Any],
        metric: str,
        seed: int,
        registry: StateRegistry,
        modes: TaskModes,
        loaders: LoaderFactory,
        ranks: Ranks,
    ) -> None:
        self.logged: Metrics = {}  # what `trial.log` has been given during this evaluation
        self._evaluate = evaluate
        self._metric = metric
        self._registry = registry
        self._modes = modes
        self._loaders = loaders
        self._ranks = ranks
        self._usual_seed = self._seed_from(seed)

    def run(self, seed: int | None = None) -> Metrics:
        """Evaluates the task, and returns its results by flat names.

        Args:
            seed: Draws other random numbers than usual, and leaves the task's generators moved on, to measure noise.
        """
        registry = self._registry
        registry.discover()
        self._ranks.copy_from_first(buffer for module in registry.modules for buffer in module.buffers())
        self._modes.eval()
        with evaluation_weights(registry.optimizers), self.randomness(seed), torch.no_grad():
            returned = self._evaluate()
            if not isinstance(returned, Mapping):
                raise TaskError(
                    f"evaluate returned {type(returned).__name__}. Return a dict, like {{{self._metric!r}: value}}."
                )
            results = dict(flattened_results({**self.logged, **returned}))
        self.logged = {}
        self._modes.train()
        return results

    def score_of(self, results: Metrics) -> float:
        """Returns the objective among rank 0's results. Every rank has to call this."""
        return self._ranks.from_first(lambda: self._own_score(results))

    @contextmanager
    def randomness(self, seed: int | None = None) -> Iterator[None]:
        """Gives an evaluation the same random numbers each time, and leaves those of training as they were."""
        generators = self._registry.generator_states()
        own_seed = self._usual_seed if seed is None else self._seed_from(seed)
        try:
            with seeded(own_seed), self._loaders.during("evaluation"):
                yield
        finally:
            if seed is None:
                self._registry.load_states(generators)

    def _seed_from(self, seed: int) -> int:
        return derived_seed(seed, "evaluation", self._ranks.rank)

    def _own_score(self, results: Metrics) -> float:
        if self._metric not in results:
            raise missing_metric(self._metric, results)
        value = results[self._metric]
        score = as_number(value)
        if score is None:
            raise TaskError(f"The metric {self._metric!r} is a {type(value).__name__}. The objective needs one number.")
        return score
