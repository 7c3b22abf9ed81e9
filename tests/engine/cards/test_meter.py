"""The driver's account of the cards, on a clock of its own."""

import json
import random
from types import SimpleNamespace

import pytest

from tuner.core.cards import Card, CardReading
from tuner.core.decisions import COMPLETED
from tuner.core.usage import Usage
from tuner.engine.cards.meter import MAX_WINDOW_SECONDS, CardMeter
from tuner.planning.messages import Report
from tuner.record.events import AttemptMeasured, AttemptStarted
from tuner.record.ledger.codec import decode_event, encode_event
from tuner.record.state import RunState
from tuner.views.model.cards import card_points, card_rows

CARD = Card("node", 0, "GPU-0", "Fake GPU", 1000)
WATTS = 50


class Account:
    def __init__(self):
        self.now = 0.0
        self.lines = []
        self.state = RunState()
        self.state.apply(AttemptStarted(trial=0, repeat=0, kind="train", slot=0))  # which starts the search's clock
        self.meter = CardMeter(self.write, lambda: self.now)

    def write(self, event):
        self.lines.append(json.dumps(encode_event(event) | {"time": self.now}))
        self.state.apply(decode_event(json.loads(self.lines[-1])))

    def report(self, now, since=0.0, trial=None, card=CARD, outcome=None, usage=None, nodes=(), **figures):
        self.now = now
        attempt = None if trial is None else SimpleNamespace(number=trial, repeat=0, restarts=0)
        report = Report(cards=[CardReading(card, now, since, **figures)], outcome=outcome, usage=usage)
        self.meter.on_report(attempt, report, nodes)

    def rows(self):
        self.meter.flush()
        return card_rows(self.state)


@pytest.mark.parametrize("has_counter", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_a_card_counts_once_while_any_worker_holds_it_and_not_in_between(seed, has_counter):
    rng = random.Random(seed)
    lives = [(start, start + rng.randint(1, 30)) for start in (rng.randint(0, 150) for _ in range(8))]
    account = Account()
    for now in range(200):
        for worker in rng.sample(range(len(lives)), len(lives)):
            start, end = lives[worker]
            if start <= now <= end:
                energy = {"joules": 10**6 + WATTS * now} if has_counter else {"watts": WATTS}
                outcome = COMPLETED if now == end else None
                account.report(now, start, worker, outcome=outcome, utilisation=0.4, used_bytes=now, **energy)
    held = len({second for start, end in lives for second in range(start, end)})
    (row,) = account.rows()
    assert account.state.gpu_hours == row.hours == pytest.approx(held / 3600)
    assert (row.joules, row.utilisation, row.peak_bytes) == (WATTS * held, 0.4, max(end for _, end in lives))
    surely = max(sum(start < now < end for start, end in lives) for now in range(200))
    possibly = max(sum(start <= now <= end for start, end in lives) for now in range(200))
    assert surely <= row.most_trials <= possibly


def test_utilisation_is_a_mean_over_time_and_a_lost_attempt_leaves_its_card():
    account = Account()
    account.report(1, trial=0, utilisation=1.0)
    account.meter.on_attempt_ended(SimpleNamespace(number=0))
    account.report(10, trial=1, utilisation=0.0)
    (row,) = account.rows()
    assert (row.utilisation, row.most_trials, row.peak_bytes, row.joules) == (0.1, 1, None, None)


def test_cards_that_nvml_does_not_know_count_apart_on_nodes_of_one_name():
    account = Account()
    for node in "ab":
        account.report(1800, card=Card("host", 0), nodes=[node])
    account.rows()
    assert account.state.gpu_hours == 1


def test_days_take_few_lines_and_a_kill_loses_at_most_the_last_window():
    account = Account()
    days = 3
    for now in range(0, days * 86400, 60):
        usage = Usage(peak_bytes=now, seconds={"updates": now})
        account.report(now, trial=0, usage=usage, utilisation=0.9, used_bytes=500, joules=now * WATTS)
        assert 0 <= now - account.state.gpu_hours * 3600 + 1e-6 <= min(max(now / 100, 2), MAX_WINDOW_SECONDS) + 60
    assert sum(map(len, account.lines)) < days * 200_000
    assert sum(isinstance(decode_event(json.loads(line)), AttemptMeasured) for line in account.lines) < 50
    points = card_points(account.state, CARD.key)
    assert 250 < len(points) <= 301 and {round(point.watts) for point in points[1:]} == {WATTS}
    assert sum(point.until - point.since for point in points) == pytest.approx(account.state.gpu_hours * 3600)
