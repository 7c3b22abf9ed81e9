"""How many trials the cluster can hold, and whether it can hold one at all."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import ray

from tuner.cluster.runtime import compat
from tuner.spec.search_file import SearchFile

logger = logging.getLogger(__name__)

NODE_LABEL = "ray.io/node-id"
ROUNDING_MARGIN = 1e-9  # so that 0.3 / 0.1 counts as 3


def _live_nodes() -> dict[str, dict[str, float]]:
    """Returns the resources of each live node, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _describe(cpu: float, gpu: float) -> str:
    return f"{cpu:g} CPU and {gpu:g} GPU"


def _times_it_fits(needed: float, available: float) -> int:
    return int(available / needed + ROUNDING_MARGIN)


@dataclass(frozen=True)
class Capacity:
    """What one trial needs, measured against the nodes that are alive at each call.

    Args:
        ranks: The number of processes in a trial.
        cpu: The cores of each rank.
        gpu: The GPUs of each rank, which may be a fraction of one.
        can_grow: Whether the cluster has an autoscaler.
    """

    ranks: int
    cpu: float
    gpu: float
    can_grow: bool

    @classmethod
    def for_search(cls, spec: SearchFile, *, is_embedded: bool) -> Capacity:
        """Resolves `gpu: auto`, and raises InputError if the cluster can never hold a trial."""
        resources = spec.settings.resources
        nodes = _live_nodes()
        if resources.gpu == "auto":
            gpu: float = int(any(node.get("GPU") for node in nodes.values()))
        else:
            gpu = resources.gpu
        can_grow = not is_embedded and compat.has_autoscaler()
        capacity = cls(resources.workers, resources.cpu, gpu, can_grow)
        slots = capacity.slots()
        logger.debug("%d trial(s) fit at once: %s", slots, capacity.shortfall())
        if not slots and not can_grow:
            raise spec.error(f"{capacity.shortfall()} Ask for less, or use a larger cluster.", "resources")
        return capacity

    def usable_nodes(self) -> dict[str, int]:
        """Returns how many ranks each live node holds, by its id, for those that hold any."""
        room = {node: self._ranks_on(resources) for node, resources in _live_nodes().items()}
        return {node: ranks for node, ranks in room.items() if ranks}

    def slots(self, excluded: Collection[str] = ()) -> int:
        """Returns how many trials can run at once without the excluded nodes."""
        room = sum(ranks for node, ranks in self.usable_nodes().items() if node not in excluded)
        return room // self.ranks

    @property
    def request(self) -> str:
        """What a trial asks for, in words."""
        per_rank = _describe(self.cpu, self.gpu)
        if self.ranks == 1:
            return per_rank
        return f"{self.ranks} workers with {per_rank} each"

    @property
    def shares_gpus(self) -> bool:
        """Whether several trials may run on one card."""
        return 0 < self.gpu <= 0.5

    def shortfall(self) -> str:
        """Returns a sentence that sets the request beside the cluster's nodes."""
        sizes = Counter(_describe(node.get("CPU", 0), node.get("GPU", 0)) for node in _live_nodes().values())
        groups = []
        for size, count in sizes.items():
            noun = "node" if count == 1 else "nodes"
            groups.append(f"{count} {noun} with {size}")
        return f"a trial asks for {self.request}, and the cluster has {'; '.join(groups)}."

    def bundles(self) -> list[dict[str, float]]:
        """Returns the bundles of a trial's placement group."""
        bundle = {"CPU": self.cpu}
        if self.gpu:
            bundle["GPU"] = self.gpu
        if self.ranks == 1:
            return [bundle]
        # With several ranks the Trainable only relays, and takes no resources.
        return [{}] + [bundle] * self.ranks

    def _ranks_on(self, node: dict[str, float]) -> int:
        by_cpu = _times_it_fits(self.cpu, node.get("CPU", 0))
        if not self.gpu:
            return by_cpu
        cards = node.get("GPU", 0)
        if self.gpu >= 1:
            return min(by_cpu, _times_it_fits(self.gpu, cards))
        per_card = _times_it_fits(self.gpu, 1)  # a fraction cannot span two cards
        return min(by_cpu, int(cards * per_card))
