"""The Trainable under which `tune-run` works. Each instance holds a slot, and runs attempt after attempt."""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune

from tuner.cluster.dashboard.leaderboard import unlisted
from tuner.cluster.pool.process import WorkerProcess
from tuner.cluster.pool.rank_group import RankGroup
from tuner.cluster.pool.share import NODE_LABEL, Share, card_name, node_and_devices
from tuner.engine.worker_config import WorkerConfig
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Reply

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class ActorHandle:
    """The driver's end of a `TrialTrainable`. It is a `WorkerHandle`."""

    actor: Any
    pid: int
    card: str

    def start(self, attempt: Attempt | None, report_seconds: float) -> None:
        # As bytes, since Ray's own pickler takes several times as long over an attempt's many classes.
        config = {"attempt": pickle.dumps(attempt), "report_seconds": report_seconds}
        # Calls from one driver arrive in order, so this lands before Tune's next call of `step`.
        self.actor.reset_config.remote(config)

    def tell(self, reply: Reply) -> None:
        self.actor.tell.remote(reply)

    def kill(self) -> None:
        ray.kill(self.actor)


def placement_of(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    """Returns the resources that Tune reserves for a slot's config."""
    share = Share(**config["share"])
    bundles = share.bundles()
    if share.card:
        return tune.PlacementGroupFactory(
            bundles, bundle_label_selector=[{NODE_LABEL: node_and_devices(share.card)[0]}]
        )
    if not config["excluded_nodes"]:
        return tune.PlacementGroupFactory(bundles)
    selectors = [{NODE_LABEL: f"!in({config['excluded_nodes']})"} for bundle in bundles if bundle]
    return tune.PlacementGroupFactory(bundles, bundle_label_selector=selectors)


class TrialTrainable(tune.Trainable):
    """Keeps a worker alive across trials, which saves the seconds that a new actor and its imports take."""

    _name = "a search"
    _worker: WorkerProcess | RankGroup

    def __repr__(self) -> str:
        return f"worker of {self._name}"  # Ray reads this once, so it cannot name a trial

    def setup(self, config: dict[str, Any], worker_config: WorkerConfig) -> None:  # type: ignore[override]
        """Starts the worker, or one for each rank."""
        share = Share(**config["share"])
        if share.card:
            os.environ[VISIBLE_DEVICES] = node_and_devices(share.card)[1]
        devices = os.environ.get(VISIBLE_DEVICES) or ",".join(map(str, ray.get_gpu_ids()))
        self._card = card_name(ray.get_runtime_context().get_node_id(), devices)
        worker_config = worker_config.holding(share.cpu, 1 if share.card else share.gpu)
        self._name = worker_config.name
        self._report_seconds = 0.0
        self._is_introduced = False
        if worker_config.settings.resources.workers > 1:
            self._worker = RankGroup(worker_config)
        else:
            self._worker = WorkerProcess(worker_config)

    @unlisted
    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Takes the next attempt or, with none, waits for one."""
        self._report_seconds = new_config["report_seconds"]
        if attempt := pickle.loads(new_config["attempt"]):
            self._worker.start(attempt)
        return True

    @unlisted
    def tell(self, reply: Reply) -> None:
        """Answers the running attempt, or orders it to end."""
        self._worker.tell(reply)

    @unlisted
    def train(self) -> Any:
        """Runs one `step`. It is overridden only to keep it out of the dashboard's list of tasks."""
        return super().train()

    def step(self) -> dict[str, Any]:
        """Returns as soon as the attempt has news, or after a short while. Training continues meanwhile."""
        # As bytes, since Tune flattens and keeps statistics of whatever else a result holds.
        result = {"report": pickle.dumps(self._worker.collect(self._report_seconds))}
        if not self._is_introduced:
            self._is_introduced = True
            actor = ray.get_runtime_context().current_actor
            result["handle"] = ray.cloudpickle.dumps(ActorHandle(actor, os.getpid(), self._card))
        return result
