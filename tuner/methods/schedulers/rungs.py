"""Rungs: the points in training at which trials are compared, and their scores there."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuner.core.progress import UNITS, Progress
from tuner.core.states import Phase
from tuner.methods.curves import projected
from tuner.methods.history import MAX_RUNG_PROGRESS, MIN_RUNG_PROGRESS
from tuner.methods.reference import Reference
from tuner.methods.schedulers.trust import Evidence, Passage
from tuner.record.state import RunState
from tuner.record.trials import Repeat, TrialRecord
from tuner.spec.settings.amounts import ROUNDING, parse_amount
from tuner.spec.settings.blocks import Search

MAX_FIRST_RUNG_PROGRESS = 1 / 5  # of the length
MAX_PASSAGES = 20  # the latest finished trials, by which a rung is trusted or not


def _earliest_rung(search: Search) -> float:
    """A handful of trials needs few rungs to thin out, so `auto` compares them later, when more can be seen."""
    if search.method == "auto" and search.trials:
        return min(max(MIN_RUNG_PROGRESS, 1 / search.trials), MAX_FIRST_RUNG_PROGRESS)
    return MIN_RUNG_PROGRESS


def first_share_for(state: RunState, trial: TrialRecord) -> float | None:
    """Returns the share of the length from which rungs count, where trials may be evaluated at different points.

    It is None where they are not, or where it is not known yet.
    """
    if trial.is_open_ended:
        return state.length.usual.first_share if state.length.usual else None
    length, every = (parse_amount(trial.origin.loop[key]) for key in ("length", "evaluate_every"))
    return None if length.unit == every.unit else state.first_share


def _multiple_of_first(search: Search, evaluations: int, at: Progress, first_share: float | None) -> float:
    """Returns how many times as far as the first rung a trial has come."""
    assert search.halving
    if search.halving.first:
        return search.halving.first.share(at)
    if first_share is None:
        return min(evaluations, at.fraction / _earliest_rung(search))
    return at.fraction / max(first_share, _earliest_rung(search))


def rungs_passed(search: Search, evaluations: int, at: Progress, first_share: float | None, window: int) -> int:
    """Returns how many rungs a trial has reached, or zero near the end of training, where there are no more.

    Args:
        search: The `search` block.
        evaluations: How many the trial has had since it began to train.
        at: Where it is.
        first_share: What `first_share_for` gives.
        window: The number of evaluations that a score is the mean of. No trial is judged on fewer.
    """
    halving = search.halving
    if not halving or evaluations < window or at.fraction > MAX_RUNG_PROGRESS:
        return 0
    multiple = _multiple_of_first(search, evaluations, at, first_share)
    if halving.last:
        multiple /= max(1, halving.last.share(at))
    if multiple < 1 - ROUNDING:
        return 0
    return 1 + int(math.log(multiple, halving.factor) + ROUNDING * 10)


class Place(NamedTuple):
    """Where a trial stands among those that have reached a rung."""

    rung: int  # counted from 1; 0 for a trial that has reached none
    better: int
    tied: int  # not counting the trial itself
    entries: int  # how many have reached the rung

    def makes_the_cut(self, factor: float) -> bool:
        """Applies ASHA's stopping rule. The quota is rounded up, so the first trial at a rung always continues."""
        return self.better < math.ceil(self.entries / factor)

    def earns_promotion(self, factor: float) -> bool:
        """Applies ASHA's promotion rule. Only a strictly better trial counts, so nobody loses on a tie."""
        return self.better < int(self.entries / factor)

    def earns_last_promotion(self, factor: float) -> bool:
        """Applies the rule for when no more trials will start, so that there is no better rival to wait for."""
        return self.better < 2 or self.makes_the_cut(factor)

    @property
    def priority(self) -> tuple[bool, int, int]:
        """Sorts trials by how many are ahead of them at their own rungs. Those that have reached none come last."""
        return not self.rung, self.better, -self.rung


@dataclass(slots=True)
class _Climb:
    """What has been read of one trial."""

    repeat: Repeat
    values: dict[int, float] = field(default_factory=dict)  # by rung
    reached_at: dict[int, int] = field(default_factory=dict)  # by rung, the index of the evaluation
    evaluations_read: int = 0
    highest_rung: int = 0
    is_on_a_rung: bool = False  # whether its latest evaluation reached one
    rate: float | None = None  # the latest learning rate
    has_rate_fallen: bool = False


class Rungs:
    """Each trial's score at each rung of its first repeat, signed so that higher is better, and where they count.

    Args:
        state: The run's record.
        search: The `search` block.
        reference: What the finished trials have shown.
    """

    def __init__(self, state: RunState, search: Search, reference: Reference) -> None:
        assert search.halving
        self.factor = search.halving.factor
        self.reference = reference
        self._state = state
        self._search = search
        self._is_told_when = search.halving.first is not None  # so nothing waits for the reference
        self._sorted_values: dict[int, list[float]] = defaultdict(list)
        self._climbs: dict[int, _Climb] = {}
        self._shares: dict[int, float] = {}  # of the length, at which each rung lies
        self._evidence: dict[int, Evidence | None] = {}
        self._evidence_version = 0

    def update(self, trial: TrialRecord) -> None:
        """Reads the trial's new evaluations."""
        repeat = trial.repeats[0]
        climb = self._climbs.get(trial.number)
        if climb is None or climb.repeat is not repeat:  # a restart replaces the repeat, and so does a new length
            self._wipe(trial.number)
            climb = self._climbs[trial.number] = _Climb(repeat)
        if not climb.evaluations_read:
            climb.rate = trial.first_rate
        first_share = first_share_for(self._state, trial)
        while climb.evaluations_read < len(repeat.evaluations):
            self._read_next(climb, first_share)

    def _wipe(self, number: int) -> None:
        if wiped := self._climbs.pop(number, None):
            for rung, value in wiped.values.items():
                self._sorted_values[rung].remove(value)
            self._evidence.clear()

    def _read_next(self, climb: _Climb, first_share: float | None) -> None:
        index = climb.evaluations_read
        evaluation = climb.repeat.evaluations[index]
        climb.evaluations_read += 1
        climb.is_on_a_rung = False
        is_warming_up = self._follow_rate(climb, evaluation.rate) or evaluation.phase is Phase.WARMUP
        if evaluation.score is None or evaluation.is_returned:
            return
        at = evaluation.at
        length = self._state.length
        trained = max(0, index + 1 - climb.repeat.untrained)
        rung = rungs_passed(self._search, trained, at, first_share, self._state.objective.window)
        if rung <= climb.highest_rung:
            return
        climb.highest_rung = rung
        if not self._is_told_when and (is_warming_up or (at.is_open_ended and not length.can_place(index, at))):
            return
        value = climb.repeat.scores_so_far[index]
        if first_share is not None:
            value = self._value_at_rung(climb.repeat, index, rung, first_share)
        if value is None:
            return
        climb.values[rung] = self._state.objective.sign * value
        climb.reached_at[rung] = index
        climb.is_on_a_rung = True
        self._shares[rung] = at.fraction
        insort(self._sorted_values[rung], climb.values[rung])

    def _follow_rate(self, climb: _Climb, rate: float | None) -> bool:
        """Takes the trial's next learning rate, and returns whether that is still on its first rise."""
        if rate is None:
            return False
        before, climb.rate = climb.rate, rate
        if before is None:
            return False
        climb.has_rate_fallen |= rate < before
        return rate > before and not climb.has_rate_fallen

    def _value_at_rung(self, repeat: Repeat, index: int, rung: int, first_share: float) -> float | None:
        """Returns the score at the rung itself, which lies between two evaluations, or None if that is unknown."""

        def multiple(index: int) -> float:
            return _multiple_of_first(self._search, index + 1, repeat.evaluations[index].at, first_share)

        score = repeat.scores_so_far[index]
        before = repeat.scores_so_far[index - 1] if index > repeat.untrained else None
        target, end = self.factor ** (rung - 1), multiple(index)
        if score is None or before is None:
            return score if self._is_told_when or math.isclose(end, target, rel_tol=0.1) else None
        start = multiple(index - 1)
        if not start < target < end - ROUNDING:
            return score
        return before + (score - before) * (target - start) / (end - start)

    def judges(self, trial: TrialRecord, *, is_final: bool) -> bool:
        """Returns whether the trial's place at its highest rung counts.

        Args:
            trial: The trial.
            is_final: Whether it would be pruned. A pause can be undone, so it need not wait for the reference.
        """
        climb = self._climbs[trial.number]
        if not climb.values or self.reference.protects(trial):
            return False
        if self._is_told_when:
            return True
        if not self.reference.knows_schedule(trial):
            return not is_final
        rung = max(climb.values)
        if self._may_be_warming_up(climb.repeat, climb.reached_at[rung]):
            return False
        if not self.counts(rung):
            return False
        evidence = self._evidence_on(rung)
        if evidence is None or not is_final:
            return True
        top = self._sorted_values[rung][-1]
        return evidence.allows_pruning(top, climb.values[rung]) and not self._is_on_course_to_win(climb)

    def counts(self, rung: int) -> bool:
        """Returns whether places at a rung count, as they do unless finished curves show that they say nothing."""
        if self._is_told_when:
            return True
        if rung <= self.last_misleading():
            return False
        evidence = self._evidence_on(rung)
        if evidence is None:
            return True
        values = self._sorted_values[rung]
        return not evidence.is_before_learning(top=values[-1], median=values[(len(values) - 1) // 2])

    def entries(self, rung: int) -> int:
        """Returns how many trials have a score at a rung."""
        return len(self._sorted_values[rung])

    def share_spared(self, rung: int) -> float | None:
        """Returns the share of a rung's trials that are too near the best to be pruned, or None without evidence."""
        if self._is_told_when:
            return 0.0
        evidence = self._evidence_on(rung)
        if evidence is None:
            return None
        values = self._sorted_values[rung]
        return statistics.fmean(not evidence.allows_pruning(values[-1], value) for value in values)

    def on_the_way_of(self, trial: TrialRecord) -> dict[int, float]:
        """Returns the share of the length at each rung, for a trial that goes on being evaluated as it has been."""
        repeat = trial.repeats[0]
        count = len(repeat.evaluations) - repeat.untrained
        if not count or not (at := repeat.evaluations[-1].at).fraction:
            return {}
        first_share = first_share_for(self._state, trial)

        def share_at(evaluations: int) -> float:
            return min(at.fraction * evaluations / count, MAX_RUNG_PROGRESS)

        def rung_at(evaluations: int) -> int:
            counters: dict[str, Any] = {unit: at[unit] * evaluations / count for unit in UNITS}
            there = Progress(**counters, fraction=share_at(evaluations))
            return rungs_passed(self._search, evaluations, there, first_share, self._state.objective.window)

        candidates = range(1 + int(MAX_RUNG_PROGRESS * count / at.fraction + ROUNDING))
        shares: dict[int, float] = {}
        while (evaluations := bisect_right(candidates, max(shares, default=0), key=rung_at)) in candidates:
            shares[rung_at(evaluations)] = share_at(evaluations)
        return shares

    def _is_on_course_to_win(self, climb: _Climb) -> bool:
        """Returns whether the trial is rising towards a better end than any finished trial's."""
        best = self.reference.best
        share = climb.repeat.at.fraction
        if best is None or best.repeats[0].running.score is None or not share:
            return False
        sign = self._state.objective.sign
        curve = [sign * score for score in climb.repeat.scores_so_far[climb.repeat.untrained :] if score is not None]
        return curve[-1] < sign * best.repeats[0].running.score < projected(curve, share)

    def _may_be_warming_up(self, repeat: Repeat, index: int) -> bool:
        """Goes by the rates of the finished trials, where a trial's own cannot show it."""
        evaluation = repeat.evaluations[index]
        if evaluation.phase is not None:
            return False
        return evaluation.at.fraction <= self.reference.warmup_end or (index == 0 and self.reference.has_seen_a_warmup)

    def last_misleading(self) -> int:
        """Returns the latest rung whose ranks mislead, or 0. No rung before it counts either."""
        if self._is_told_when:
            return 0
        found = (rung for rung in self._shares if (evidence := self._evidence_on(rung)) and evidence.misleads)
        return max(found, default=0)

    def verdicts(self) -> tuple[list[float], list[float]]:
        """Returns the rungs that are given up, and the others, each as a share of the length."""
        last = self.last_misleading()
        shares = [(rung, share) for rung, share in sorted(self._shares.items()) if self._sorted_values[rung]]
        return [share for rung, share in shares if rung <= last], [share for rung, share in shares if rung > last]

    def _evidence_on(self, rung: int) -> Evidence | None:
        if self._evidence_version != self.reference.version:
            self._evidence_version = self.reference.version
            self._evidence.clear()
        if rung not in self._evidence:
            latest = sorted(self.reference.shapes, reverse=True)[:MAX_PASSAGES]
            passages = [passage for number in latest if (passage := self._passage(number, rung))]
            self._evidence[rung] = Evidence(passages) if passages else None
        return self._evidence[rung]

    def _passage(self, number: int, rung: int) -> Passage | None:
        climb = self._climbs.get(number)
        if climb is None or rung not in climb.values or climb.repeat.running.score is None:
            return None
        sign = self._state.objective.sign
        shape = self.reference.shapes[number]
        share = climb.repeat.evaluations[climb.reached_at[rung]].at.fraction
        final = sign * climb.repeat.running.score
        return Passage(climb.values[rung], final, shape.noise, share <= shape.flat_until, share < shape.last_jump)

    def is_on_a_rung(self, trial: TrialRecord) -> bool:
        """Returns whether the trial's latest evaluation reached a new rung."""
        return trial.repeat == 0 and self._climbs[trial.number].is_on_a_rung

    def place(self, trial: TrialRecord) -> Place:
        """Returns the trial's place at the highest rung that it has reached."""
        climb = self._climbs[trial.number]
        if not climb.values:
            return Place(rung=0, better=0, tied=0, entries=1)
        rung = max(climb.values)
        values = self._sorted_values[rung]
        worse = bisect_left(values, climb.values[rung])
        not_better = bisect_right(values, climb.values[rung])
        return Place(
            rung,
            better=len(values) - not_better,
            tied=not_better - worse - 1,
            entries=len(values) - self._carried_behind(rung, climb.values[rung]),
        )

    def _carried_behind(self, rung: int, value: float) -> int:
        """Counts the protected trials that trail a value. They had no cut to make, so they add nothing to the quota."""
        if rung == 1:
            return 0
        climbs = (self._climbs.get(number) for number in self.reference.protected())
        return sum(climb.values.get(rung, math.inf) < value for climb in climbs if climb)

    def repeats_an_earlier_trial(self, trial: TrialRecord) -> bool:
        """Returns whether an earlier trial had exactly the same scores, as when configs differ in a key without effect.

        A score that has not moved shows nothing of the kind, and nor does one that nearly all trials share.
        """
        place = self.place(trial)
        values = self._climbs[trial.number].values
        if not place.tied or len(set(values.values())) < 2 or place.entries - place.tied <= 2:
            return False
        earlier = (climb for number, climb in self._climbs.items() if number < trial.number)
        return any(values.items() <= climb.values.items() for climb in earlier)

    def should_prune(self, trial: TrialRecord) -> bool:
        """Returns whether the trial has just missed the cut at a rung, and that is reason enough to end it for good."""
        if not self.is_on_a_rung(trial) or self.place(trial).makes_the_cut(self.factor):
            return False
        return self.judges(trial, is_final=True)


def _mean_of_first_repeats(trial: TrialRecord, count: int) -> float | None:
    scores = [repeat.score for repeat in trial.repeats[:count] if repeat.score is not None]
    if len(scores) < count:
        return None
    return statistics.fmean(scores)


def trails_after_repeat(state: RunState, trial: TrialRecord) -> bool:
    """Returns whether most trials did better over the same folds or seeds. The trial's latest repeat has just ended."""
    count = trial.repeat + 1
    own = _mean_of_first_repeats(trial, count)
    if own is None:
        return False
    rivals = [other for other in state.trials.values() if other is not trial and other.repeats[count - 1].ended]
    means = [mean for other in rivals if (mean := _mean_of_first_repeats(other, count)) is not None]
    better = sum(state.objective.sign * mean > state.objective.sign * own for mean in means)
    return 2 * better >= len(means) + 1
