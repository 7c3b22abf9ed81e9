"""What one worker holds of the cluster, and how many such workers a node has room for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

NODE_LABEL = "ray.io/node-id"
NodeResources = Mapping[str, float]  # as Ray names them: CPU, GPU


def describe(cpu: float, gpu: float) -> str:
    """Returns cores and GPUs in words."""
    return f"{cpu:g} CPU and {gpu:g} GPU"


def card_name(node: str, devices: str) -> str:
    """Returns the name of a card, from Ray's id of its node and the `CUDA_VISIBLE_DEVICES` that selects it."""
    return f"{node}/{devices}"


def node_and_devices(card: str) -> tuple[str, str]:
    """Takes a `card_name` apart."""
    node, _, devices = card.partition("/")
    return node, devices


def _times_it_fits(needed: float, available: float) -> int:
    return math.floor(round(available / needed, 9))  # rounded, so that 0.3 / 0.1 counts as 3


@dataclass(frozen=True)
class Share:
    """The resources of one worker, and so of the trial that it runs.

    Attributes:
        cpu: The cores of each rank.
        gpu: The GPUs of each rank, which may be a fraction of one.
        ranks: The number of processes in a trial.
        card: For a guest, the card that it trains on. Another worker holds that card, so a guest holds no GPU.
    """

    cpu: float
    gpu: float
    ranks: int = 1
    card: str | None = None

    def __str__(self) -> str:
        per_rank = describe(self.cpu, self.gpu)
        if self.ranks == 1:
            return per_rank
        return f"{self.ranks} workers with {per_rank} each"

    @property
    def shares_gpu(self) -> bool:
        """Whether such a worker never has a card to itself."""
        return self.card is not None or 0 < self.gpu <= 0.5

    def ranks_on(self, node: NodeResources) -> int:
        """Returns how many ranks fit on a node."""
        by_cpu = _times_it_fits(self.cpu, node.get("CPU", 0))
        if not self.gpu:
            return by_cpu
        cards = node.get("GPU", 0)
        if self.gpu >= 1:
            return min(by_cpu, _times_it_fits(self.gpu, cards))
        per_card = _times_it_fits(self.gpu, 1)  # a fraction cannot span two cards
        return min(by_cpu, int(cards * per_card))

    def bundles(self) -> list[dict[str, float]]:
        """Returns the bundles of the worker's placement group."""
        bundle = {"CPU": self.cpu}
        if self.gpu:
            bundle["GPU"] = self.gpu
        if self.ranks == 1:
            return [bundle]
        # With several ranks the Trainable only relays, and takes no resources.
        return [{}] + [bundle] * self.ranks
