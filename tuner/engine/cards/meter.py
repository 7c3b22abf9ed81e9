"""Turns the workers' readings into a few events: what each card has done, and what each attempt has taken."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tuner.core.cards import Card, CardReading
from tuner.core.usage import Usage
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Report
from tuner.record.events import AttemptMeasured, CardUsed, Event

# An event covers this share of the time so far, within these bounds. That is also the most that a kill can lose.
WINDOW_SHARE = 0.01
MIN_WINDOW_SECONDS = 2
MAX_WINDOW_SECONDS = 120
MAX_SPANS = 64  # of a card; no worker that held it before so many breaks can still report
GROWTH = 1.25  # a running attempt is recorded again when its memory or its time has grown by this factor
MIN_ATTEMPT_SECONDS = 10  # before its time counts as growing


@dataclass
class _Window:
    """What a card has done since its last event."""

    seconds: float = 0.0
    sampled_seconds: float = 0.0  # those of them with a utilisation
    busy_seconds: float = 0.0
    peak_bytes: int | None = None
    joules: float | None = None
    trials: int = 0  # the most at once


@dataclass(frozen=True)
class _Span:
    """A stretch in which a card was held without a break, on its node's clock."""

    since: float
    until: float
    counters: tuple[float, ...]  # the lowest and the highest count of energy that were read in it, if any was

    @property
    def seconds(self) -> float:
        return self.until - self.since

    @property
    def joules(self) -> float:
        return self.counters[-1] - self.counters[0] if self.counters else 0.0

    def joined(self, other: _Span) -> _Span:
        counters = sorted(self.counters + other.counters)
        return _Span(min(self.since, other.since), max(self.until, other.until), (*counters[:1], *counters[-1:]))


@dataclass
class _HeldCard:
    spans: list[_Span] = field(default_factory=list)  # that have been counted; no two touch
    trials: set[int] = field(default_factory=set)
    window: _Window = field(default_factory=_Window)

    def add(self, reading: CardReading) -> None:
        """Counts the part of its worker's life that no reading has covered yet, so that a shared card counts once."""
        life = _Span(reading.held_since, reading.time, () if reading.joules is None else (reading.joules,))
        touched = [span for span in self.spans if span.since <= life.until and life.since <= span.until]
        joined = reduce(_Span.joined, touched, life)
        self.spans = [span for span in self.spans[-MAX_SPANS:] if span not in touched] + [joined]

        window = self.window
        seconds = joined.seconds - sum(span.seconds for span in touched)
        window.seconds += seconds
        if reading.utilisation is not None:
            window.sampled_seconds += seconds
            window.busy_seconds += reading.utilisation * seconds
        if reading.used_bytes is not None:
            window.peak_bytes = max(window.peak_bytes or 0, reading.used_bytes)
        if joined.counters:
            window.joules = (window.joules or 0) + joined.joules - sum(span.joules for span in touched)
        elif reading.watts is not None:
            window.joules = (window.joules or 0) + reading.watts * seconds


class CardMeter:
    """Takes every report of every worker, and records the use of the cards that they hold.

    Args:
        write: Records an event.
        clock: The driver's clock.
    """

    def __init__(
        self, write: Callable[[Event], None] = lambda event: None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._write = write
        self._clock = clock
        self._began = self._flushed_at = clock()
        self._cards: dict[tuple[str, Card], _HeldCard] = {}
        self._recorded: dict[int, Usage] = {}  # of the running attempts, by trial

    def on_report(self, attempt: Attempt | None, report: Report, nodes: Sequence[str] = ()) -> None:
        """Takes a report before the planner does. `nodes` tells apart Ray nodes that have one host name."""
        if not report.cards:
            return
        cards: dict[Card, _HeldCard] = {}
        for reading in report.cards:
            card = reading.card
            place = "" if card.uuid or len(set(nodes)) != 1 else nodes[0]
            held = cards[card] = self._cards.setdefault((place, card), _HeldCard())
            held.add(reading)
            if attempt:
                held.trials.add(attempt.number)
            held.window.trials = max(held.window.trials, len(held.trials))
        if attempt:
            self._record_attempt(attempt, report, list(cards))
        if attempt and report.outcome:
            self.on_attempt_ended(attempt)
        window = (self._flushed_at - self._began) * WINDOW_SHARE
        if self._clock() - self._flushed_at >= min(max(window, MIN_WINDOW_SECONDS), MAX_WINDOW_SECONDS):
            self.flush()

    def on_attempt_ended(self, attempt: Attempt) -> None:
        """Takes an attempt off its cards. Only one that has lost its worker needs this call."""
        self._recorded.pop(attempt.number, None)
        for held in self._cards.values():
            held.trials.discard(attempt.number)

    def flush(self) -> None:
        """Records what each card has done since its last event."""
        self._flushed_at = self._clock()
        for (_, card), held in self._cards.items():
            window = held.window
            if window.seconds <= 0:
                continue
            held.window = _Window()
            event = CardUsed(
                card=card,
                seconds=round(window.seconds, 3),
                utilisation=round(window.busy_seconds / window.sampled_seconds, 3) if window.sampled_seconds else None,
                peak_bytes=window.peak_bytes,
                joules=None if window.joules is None else round(window.joules, 1),
                trials=window.trials,
            )
            self._write(event)

    def _record_attempt(self, attempt: Attempt, report: Report, cards: list[Card]) -> None:
        usage = report.usage
        recorded = self._recorded.get(attempt.number)
        if usage is None or not (report.outcome or recorded is None or _has_grown(usage, recorded)):
            return
        self._recorded[attempt.number] = usage
        event = AttemptMeasured(
            trial=attempt.number,
            repeat=attempt.repeat,
            restarts=attempt.restarts,
            cards=[card.key for card in cards],
            peak_bytes=usage.peak_bytes,
            seconds=usage.seconds,
        )
        self._write(event)


def _has_grown(usage: Usage, recorded: Usage) -> bool:
    has_more_memory = (usage.peak_bytes or 0) > GROWTH * (recorded.peak_bytes or 0)
    seconds, recorded_seconds = (sum(measured.seconds.values()) for measured in (usage, recorded))
    return has_more_memory or seconds > max(GROWTH * recorded_seconds, MIN_ATTEMPT_SECONDS)
