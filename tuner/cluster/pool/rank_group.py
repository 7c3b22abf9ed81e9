"""One trial on several ranks: an actor for each, in the placement group that Tune made for the slot."""

from __future__ import annotations

import os
import socket
from dataclasses import replace
from datetime import timedelta
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tuner.cluster.dashboard.leaderboard import unlisted
from tuner.cluster.pool.process import WorkerProcess
from tuner.cluster.runtime.network import interface_with
from tuner.engine.mailbox import WorkerReport
from tuner.engine.worker_config import WorkerConfig
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Reply

COLLECTIVE_TIMEOUT = timedelta(hours=2)  # it can be long, since Ray reports a dead rank at once


class Rank:
    """The actor of one rank: a worker that is also a member of the trial's process group."""

    def __init__(self, config: WorkerConfig, rank: int) -> None:
        self._config = config
        self._rank = rank
        self.worker = WorkerProcess(config, rank)

    def __repr__(self) -> str:
        return f"rank {self._rank} of {self._config.name}"

    def open_rendezvous(self) -> tuple[str, int]:
        """Starts the store through which the ranks find each other, and returns its host and port."""
        import torch.distributed as dist

        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0))  # torch's own would listen on every interface
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, host: str, port: int) -> None:
        """Joins the process group, and returns once every rank has."""
        import torch
        import torch.distributed as dist

        # Gloo would listen on the address of the host's name, which on Debian and Ubuntu is 127.0.1.1.
        if interface := interface_with(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if self._rank > 0:
            self._store = dist.TCPStore(host, port)
        backend = "gloo"
        if self._config.gpus and torch.cuda.is_available():
            backend = "cpu:gloo,cuda:nccl"  # progress and decisions travel on the CPU, whatever the gradients use
        size = self._config.settings.resources.workers
        dist.init_process_group(
            backend, store=self._store, rank=self._rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
        )

    @unlisted
    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the worker."""
        return getattr(self.worker, method)(*arguments)


class RankGroup:
    """Offers the methods of one worker for all of a trial's ranks.

    An error here ends the Tune trial, and with it every rank, so that none can hang.

    Args:
        config: What the driver tells every worker.
    """

    def __init__(self, config: WorkerConfig) -> None:
        resources = config.settings.resources
        group = ray.util.get_current_placement_group()
        assert group
        actor: Any = ray.remote(num_cpus=resources.cpu, num_gpus=config.gpus)(Rank)
        self._ranks = []
        for rank in range(resources.workers):
            placement = PlacementGroupSchedulingStrategy(group, rank)
            self._ranks.append(actor.options(scheduling_strategy=placement).remote(config, rank))
        first_reports: list[WorkerReport] = ray.get([rank.call.remote("collect", 0) for rank in self._ranks])
        self._unsent_readings = [reading for report in first_reports for reading in report.cards]
        self._startup_error = next((report for report in first_reports if report.startup_error), None)
        if self._startup_error:
            return
        host, port = ray.get(self._ranks[0].open_rendezvous.remote())
        ray.get([rank.join.remote(host, port) for rank in self._ranks])

    def start(self, attempt: Attempt) -> None:
        """Begins the attempt on every rank."""
        ray.get([rank.call.remote("start", attempt) for rank in self._ranks])

    def tell(self, reply: Reply) -> None:
        """Answers the running attempt, or orders it to end. Rank 0 passes the order on to the others."""
        self._ranks[0].call.remote("tell", reply)

    def collect(self, seconds: float) -> WorkerReport:
        """Returns rank 0's report, with the first error that any rank has raised as its outcome."""
        if self._startup_error:
            return self._startup_error
        report: WorkerReport = ray.get(self._ranks[0].call.remote("collect", seconds))
        # The others are asked second, so that a rank's death is reported instead of the error it causes on rank 0.
        others: list[WorkerReport] = ray.get([rank.call.remote("collect", 0) for rank in self._ranks[1:]])
        report.cards[:0] = self._unsent_readings
        self._unsent_readings = []
        for other in others:
            report.nodes += other.nodes
            report.cards += other.cards
            if report.usage and other.usage and (other.usage.peak_bytes or 0) > (report.usage.peak_bytes or 0):
                report.usage = replace(report.usage, peak_bytes=other.usage.peak_bytes)
            report.needs_restart |= other.needs_restart
        for outcome in (report.outcome, *(other.outcome for other in others)):
            if outcome and outcome.was_raised:
                report.outcome = outcome
                report.needs_restart = True  # the other ranks are stuck waiting for the one that raised
                break
        return report
