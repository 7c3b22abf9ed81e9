"""A run's GPUs as every view shows them: a row for each card, and its samples over time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tuner.record.cards import CardRecord, CardSample, merged
from tuner.record.state import RunState
from tuner.record.text import counted, number_text, one_line, size_text

MAX_POINTS = 300
JOULES_IN_A_WATT_HOUR = 3600


@dataclass(frozen=True)
class CardRow:
    """What a card has done while the run held it. Whatever the card cannot say is None."""

    key: str  # as an attempt's `usage.cards` names it
    label: str  # such as `GPU 0 (NVIDIA H100)`
    node: str
    index: int
    total_bytes: int | None
    hours: float
    utilisation: float | None  # the mean share of the time in which any kernel ran, from 0 to 1
    peak_bytes: int | None  # of the whole card, other people's processes included
    joules: float | None
    most_trials: int  # at once
    packing: str | None  # how many trials it may hold, and why, if tuner has decided that


@dataclass(frozen=True)
class CardPoint:
    """A stretch of a card's time, on the search's clock."""

    since: float
    until: float
    utilisation: float | None
    peak_bytes: int | None
    watts: float | None
    trials: int  # the most at once


def card_rows(state: RunState) -> list[CardRow]:
    """Returns a row for each card that the run has held, by node and index."""
    has_many_nodes = len({record.card.node for record in state.cards.values()}) > 1
    packings = {change.card: f"limit {change.trials}: {change.reason}" for change in state.packings}
    rows = [_row(record, packings.get(key), names_node=has_many_nodes) for key, record in state.cards.items()]
    return sorted(rows, key=lambda row: (row.node, row.index))


def _row(record: CardRecord, packing: str | None, *, names_node: bool) -> CardRow:
    card = record.card
    total = record.total
    label = f"GPU {card.index}"
    if names_node:
        label += f" of {card.node}"
    if card.name:
        label += f" ({card.name})"
    return CardRow(
        key=card.key,
        label=one_line(label),
        node=card.node,
        index=card.index,
        total_bytes=card.total_bytes,
        hours=total.seconds / 3600,
        utilisation=None if total.utilisation is None else round(total.utilisation, 3),
        peak_bytes=total.peak_bytes,
        joules=None if total.joules is None else round(total.joules, 1),
        most_trials=total.trials,
        packing=packing and one_line(packing),
    )


def card_points(state: RunState, key: str, most: int = MAX_POINTS) -> list[CardPoint]:
    """Returns a card's samples over time, merged into about `most` points. They leave gaps where it was not held."""
    samples = state.cards[key].samples
    width = samples[-1].until / most
    groups: dict[int, list[CardSample]] = {}
    for sample in samples:
        groups.setdefault(math.ceil(sample.until / width) if width else 0, []).append(sample)
    points = []
    for sample in map(merged, groups.values()):
        since = max(0.0, sample.until - sample.seconds)  # a worker starts before the search's clock does
        points.append(
            CardPoint(since, sample.until, sample.utilisation, sample.peak_bytes, sample.watts, sample.trials)
        )
    return points


def present_samples(state: RunState) -> dict[str, CardSample]:
    """Returns the newest sample of each card that is still held, by its key."""
    newest = {key: record.samples[-1] for key, record in state.cards.items()}
    now = max((sample.until for sample in newest.values()), default=0.0)
    return {key: sample for key, sample in newest.items() if now - sample.until < 1}  # they are recorded together


def _memory_text(used: int, total: int | None) -> str:
    return f"{size_text(used)} of {size_text(total)}" if total else size_text(used)


def energy_text(joules: float) -> str:
    """Returns energy as an electricity meter shows it."""
    watt_hours = joules / JOULES_IN_A_WATT_HOUR
    if watt_hours < 1000:
        return f"{number_text(watt_hours, 3)} Wh"
    return f"{number_text(watt_hours / 1000, 3)} kWh"


def gpu_hours_text(hours: float) -> str:
    """Returns GPU hours as in `1.25 GPU hours`."""
    return f"{number_text(round(hours, 4), 3)} GPU hours"


def _line(row: CardRow, facts: list[str]) -> str:
    line = f"{row.label}: {', '.join(facts)}"
    return f"{line} ({row.packing})" if row.packing else line


def card_text(row: CardRow) -> str:
    """Returns what a card has done over the whole run, in a few words."""
    facts = [f"up to {row.most_trials} trials at once" if row.most_trials > 1 else "not shared"]
    if row.utilisation is not None:
        facts.append(f"{row.utilisation:.0%} busy")
    if row.peak_bytes is not None:
        facts.append(f"at most {_memory_text(row.peak_bytes, row.total_bytes)}")
    if row.joules is not None:
        facts.append(energy_text(row.joules))
    return _line(row, facts)


def present_text(row: CardRow, sample: CardSample) -> str:
    """Returns what a card is doing now, in a few words."""
    facts = [counted(sample.trials, "trial")]
    if sample.utilisation is not None:
        facts.append(f"{sample.utilisation:.0%} busy")
    if sample.peak_bytes is not None:
        facts.append(_memory_text(sample.peak_bytes, row.total_bytes))
    if sample.watts:
        facts.append(f"{sample.watts:.0f} W")
    return _line(row, facts)
