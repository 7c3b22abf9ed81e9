"""Ray as the place where a search runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from tuner.cluster.runtime.connection import Connection, connected, import_ray
from tuner.cluster.runtime.environment import STARTED_BY_TUNER, collector_paused
from tuner.engine.loop import DriverLoop
from tuner.engine.provenance import check_pip_has_no_secret, declared_variables, import_checked
from tuner.engine.worker_config import WorkerConfig
from tuner.record.run import Run
from tuner.spec.search_file import SearchFile

# Ray takes seconds to import and reads its settings as it does, so the modules that need it wait for `prepare`.
if TYPE_CHECKING:
    from tuner.cluster.pool.capacity import Capacity


class RayExecutor:
    """Runs attempts in the actors of a `tune.Tuner`.

    Args:
        config: What each worker is told.
        capacity: What a trial needs, and what the cluster has.
        warn: Shows a warning.
        on_loss: Is called if Ray itself goes away.
    """

    def __init__(
        self, config: WorkerConfig, capacity: Capacity, warn: Callable[[str], None], on_loss: Callable[[str], None]
    ) -> None:
        self._config = config
        self._capacity = capacity
        self._warn = warn
        self._on_loss = on_loss

    def execute(self, loop: DriverLoop) -> None:
        """Runs the loop's attempts until the planner has no more work."""
        from tuner.cluster.dashboard.view import DashboardView
        from tuner.cluster.pool.dispatcher import Dispatcher
        from tuner.cluster.pool.tune_adapter import run_under_tune
        from tuner.cluster.runtime.watchdog import Watchdog

        with Watchdog(self._on_loss):
            view = DashboardView(self._config.name, loop.planner.status().state)
            run_under_tune(Dispatcher(loop, self._capacity, view, self._warn), self._config)


class RayBackend:
    """Starts an embedded Ray or joins a cluster, for the driver.

    Args:
        spec: The search file.
        address: The cluster's address, or None for an embedded Ray.
    """

    _connection: Connection
    _capacity: Capacity

    def __init__(self, spec: SearchFile, address: str | None) -> None:
        self._spec = spec
        self._address = address

    def prepare(self, meanwhile: Callable[[], object]) -> None:
        """Checks that the task imports, and does the driver's own slow imports during the wait."""
        if self._address and STARTED_BY_TUNER not in os.environ:
            check_pip_has_no_secret(self._spec)
        with import_checked(self._spec, has_other_nodes=self._address is not None), collector_paused():
            meanwhile()
            import_ray(self._address)
            if self._spec.settings.search.method == "auto":
                import_module("tuner.methods.samplers.auto")

    @contextmanager
    def connect(self) -> Iterator[str | None]:
        """Connects to Ray within the block, and yields the address of its dashboard."""
        from tuner.cluster.pool.capacity import Capacity

        pip = self._spec.settings.environment.pip
        has_dashboard = self._spec.settings.tracking.dashboard
        with connected(self._spec.name, self._address, pip=pip, has_dashboard=has_dashboard) as self._connection:
            self._capacity = Capacity.for_search(self._spec, is_embedded=self._connection.is_embedded)
            yield self._connection.dashboard

    def executor(self, run: Run, warn: Callable[[str], None], on_loss: Callable[[str], None]) -> RayExecutor:
        """Returns the executor for the run. Call it inside `connect`."""
        config = WorkerConfig(
            name=self._spec.name,
            run_id=run.id,
            location=run.store.location,
            driver=run.state.drivers[-1],
            settings=self._spec.settings,
            gpus=self._capacity.gpu,
            variables=self._connection.variables | declared_variables(self._spec),
            secrets=self._spec.secrets,
        )
        return RayExecutor(config, self._capacity, warn, on_loss)
