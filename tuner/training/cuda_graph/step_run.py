"""One call of a task's `train_step`, with all that it has drawn and updated."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from torch.optim import Optimizer

from tuner.training.cuda_graph.rates import DeviceRates, groups_of
from tuner.training.data.batches import Batches
from tuner.training.optim.optimization import Optimization
from tuner.training.optim.reductions import LossFunction, Terms
from tuner.training.optim.tally import QueuedUpdate
from tuner.training.task import Task

Updates = list[tuple[QueuedUpdate, Batches]]


class StepRun:
    """Stands in for the stream and the updater while `train_step` runs.

    Args:
        optimization: The trial's.
        rates: The learning rates on the device.
        ready: The results of the step's first draws, if they were made before it.
        draw: Makes any further draw. By default, the stream does.
        is_capturing: Whether kernels are captured and not run.
        is_tallied: Whether `updates` are counted at once. If not, the step can be taken back.

    Attributes:
        drawn: The result of each draw.
        updates: Those that the device decides on, each with its batches.
        has_waited: Whether there was any other update.
        is_updating: Whether an update is under way.
    """

    def __init__(
        self,
        optimization: Optimization,
        rates: DeviceRates,
        ready: Iterable[Batches] = (),
        *,
        draw: Callable[[], Batches] | None = None,
        is_capturing: bool = False,
        is_tallied: bool = True,
    ) -> None:
        self.drawn: list[Batches] = []
        self.updates: Updates = []
        self.has_waited = False
        self.is_updating = False
        self._optimization = optimization
        self._rates = rates
        self._ready = deque(ready)
        self._draw = draw or optimization.stream.next_batches
        self._is_capturing = is_capturing
        self._is_tallied = is_tallied

    def run(self, task: Task) -> StepRun:
        """Calls the task's `train_step`, and returns this record of it."""
        self._optimization.stand_in = self
        try:
            task.train_step(task.trial)
        finally:
            self._optimization.stand_in = None
        return self

    def next_batches(self) -> Batches:
        self.drawn.append(self._ready.popleft() if self._ready else self._draw())
        return self.drawn[-1]

    def update(self, loss_function: LossFunction, optimizers: Sequence[Optimizer], batches: Batches) -> Terms:
        updater = self._optimization.updater
        groups = groups_of(self._optimization.registry.optimizers)
        if not self._is_capturing:
            self._rates.refresh(groups)
        self.is_updating = True
        with self._rates.in_use(groups, is_capturing=self._is_capturing):
            terms, update = updater.launch(loss_function, optimizers, batches)
        self.is_updating = False
        if update is None:
            self.has_waited = True
            return terms
        self.updates.append((update, batches))
        if self._is_tallied:
            updater.tally.add_queued(update, batches)
        # The update's own are read after the whole step, by when the task may have changed these in place.
        return {name: term.clone() for name, term in terms.items()}
