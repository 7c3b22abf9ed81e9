"""What the driver tells a worker once, and what a worker reports each time that it is asked."""

from __future__ import annotations

from dataclasses import dataclass, field

from tuner.record.ledger import Event
from tuner.record.trials import Counters
from tuner.spec.settings import Settings


@dataclass(frozen=True)
class Briefing:
    name: str
    run_id: str
    location: str
    driver: Event
    settings: Settings
    gpus: float  # for each rank
    variables: dict[str, str]


@dataclass
class Report:
    events: list[Event] = field(default_factory=list)
    at: Counters | None = None
    is_asking: bool = False
    unfit: str | None = None  # why this worker cannot train at all
    is_spoilt: bool = False  # its process cannot be used for another trial
