"""Ray as the place where a search runs.

Ray takes seconds to import and reads its settings as it does, so the modules that need it wait for `prepare`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from tuner.cluster.packing.rules import wants_sharing
from tuner.cluster.pool.share import Share
from tuner.cluster.pool.worker_pool import WorkerPool
from tuner.cluster.runtime import compat
from tuner.cluster.runtime.connection import Connection, connected, import_ray
from tuner.cluster.runtime.environment import STARTED_BY_TUNER, collector_paused
from tuner.engine.loop import DriverLoop
from tuner.engine.provenance import check_pip_has_no_secret, declared_variables, import_checked
from tuner.engine.worker_config import WorkerConfig
from tuner.record.run import Run
from tuner.spec.search_file import SearchFile


@dataclass(frozen=True)
class RayExecutor:
    """Runs attempts in the actors of a `tune.Tuner`.

    Attributes:
        spec: The search file.
        config: What each worker is told.
        pool: The workers.
        warn: Shows a warning.
        on_loss: Is called if Ray itself goes away.
        has_dashboard: False if the cluster is known to have none.
    """

    spec: SearchFile
    config: WorkerConfig
    pool: WorkerPool
    warn: Callable[[str], None]
    on_loss: Callable[[str], None]
    has_dashboard: bool

    def execute(self, loop: DriverLoop) -> None:
        """Runs the loop's attempts until the planner has no more work."""
        from tuner.cluster.dashboard.view import DashboardView
        from tuner.cluster.pool.dispatcher import Dispatcher
        from tuner.cluster.pool.nodes import NodeChecks
        from tuner.cluster.pool.tune_adapter import run_under_tune
        from tuner.cluster.runtime.watchdog import Watchdog

        warn_once = cache(self.warn)
        with Watchdog(self.on_loss):
            view = DashboardView(self.config.name, loop.planner.status().state, has_dashboard=self.has_dashboard)
            packer = None
            if self.pool.share.gpu and wants_sharing(self.spec):
                from tuner.cluster.pool.packer import Packer

                packer = Packer(self.spec, self.pool, loop.planner, warn_once)
            dispatcher = Dispatcher(loop, self.pool, NodeChecks(self.pool, warn_once), view.update, warn_once, packer)
            run_under_tune(dispatcher, self.config)


class RayBackend:
    """Starts an embedded Ray or joins a cluster, for the driver.

    Args:
        spec: The search file.
        address: The cluster's address, or None for an embedded Ray.

    Attributes:
        pool: The search's workers, inside `connect`.
    """

    pool: WorkerPool
    _connection: Connection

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
        pip = self._spec.settings.environment.pip
        has_dashboard = self._spec.settings.tracking.dashboard
        with connected(self._spec.name, self._address, pip=pip, has_dashboard=has_dashboard) as self._connection:
            self.pool = self._create_pool()
            yield self._connection.dashboard

    def executor(self, run: Run, warn: Callable[[str], None], on_loss: Callable[[str], None]) -> RayExecutor:
        """Returns the executor for the run. Call it inside `connect`."""
        config = WorkerConfig(
            name=self._spec.name,
            run_id=run.id,
            location=run.store.location,
            driver=run.state.drivers[-1],
            settings=self._spec.settings,
            variables=self._connection.variables | declared_variables(self._spec),
            secrets=self._spec.secrets,
        )
        has_dashboard = bool(self._connection.dashboard) or self._connection.is_callers
        return RayExecutor(self._spec, config, self.pool, warn, on_loss, has_dashboard)

    def _create_pool(self) -> WorkerPool:
        """Resolves `gpu: auto` and `shared`, and raises InputError if the cluster can never hold a trial."""
        from tuner.cluster.pool.nodes import live_nodes

        resources = self._spec.settings.resources
        nodes = live_nodes()
        has_gpu = any(node.get("GPU") for node in nodes.values())
        gpu = int(has_gpu) if isinstance(resources.gpu, str) else resources.gpu
        can_grow = not self._connection.is_embedded and compat.has_autoscaler()
        try:
            return WorkerPool(Share(resources.cpu, gpu, resources.workers), nodes, can_grow=can_grow)
        except ValueError as shortfall:
            raise self._spec.error(f"{shortfall} Ask for less, or use a larger cluster.", "resources") from None
