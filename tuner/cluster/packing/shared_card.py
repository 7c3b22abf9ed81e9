"""What a search knows of one card that it shares, and how the card backs off after a failure."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tuner.cluster.packing.policy import CardPolicy
from tuner.planning.attempts import Attempt

PATIENCE_SECONDS = 60  # that guests wait for a new holder of their card, and for which a card first backs off
CROWDED = "a trial has failed beside the others"


@dataclass(eq=False)
class SharedCard:
    """A card that a worker of the search has held."""

    key: str  # by which the record knows it
    node: str
    policy: CardPolicy
    held_at: float  # when its holder last reported
    started: set[int] = field(default_factory=set)  # the indices of its slots that have a worker
    waiting: list[Attempt] = field(default_factory=list)  # for its memory
    waiting_since: float = 0.0
    admitted: Attempt | None = None  # the last whose wait has ended
    back_off: dict[str, float] = field(default_factory=dict)  # the most trials for now, by the reason
    backs_off_until: float = -math.inf
    setbacks: int = 0
    crowded_out: set[int] = field(default_factory=set)  # the trials for which it has backed off
    most_slots: float = 1  # that its node and the search file allow, whether or not they touch the card

    def limit_to(self, trials: int, reason: str, now: float) -> None:
        """Backs off after a failure that the readings did not foretell, for twice as long as the last time."""
        if now >= self.backs_off_until:
            self.backs_off_until = now + PATIENCE_SECONDS * 2**self.setbacks
            self.setbacks += 1
            self.back_off = {}
            self.crowded_out.clear()
        self.back_off[reason] = min(trials, self.back_off.get(reason, trials))

    def clear_of_blame(self, trial: int) -> None:
        """Lifts a limit that is due only to this trial, which has now failed alone too."""
        if self.crowded_out == {trial} and self.back_off.keys() == {CROWDED}:
            self.backs_off_until = -math.inf
            self.setbacks -= 1
        self.crowded_out.discard(trial)
