"""The rules that pick a command's score among its series. Each rule narrows the field, or leaves it as it is."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

from tuner.runners.command.log_files.watcher import CSV, JSON_LINES, TENSORBOARD
from tuner.runners.command.scores.candidate import Candidate, Value
from tuner.runners.command.scores.readings import PRINTED, REDRAWN, Kind, Phase
from tuner.runners.command.startup.tuner_connection import (
    HYDRA_MAIN,
    LIGHTNING,
    MLFLOW,
    REPORT,
    WANDB_LOG,
    WANDB_SUMMARY,
)

# Best first.
SOURCES = (REPORT, HYDRA_MAIN, WANDB_LOG, MLFLOW, LIGHTNING, TENSORBOARD, CSV, JSON_LINES, WANDB_SUMMARY, PRINTED)
FILE_SOURCES = (TENSORBOARD, CSV, JSON_LINES)
TELLING_PRECISION = 1e-3  # relative; numbers with fewer digits are too often equal by chance

Field = list[Candidate]


def is_whole(candidate: Candidate) -> bool:
    """Returns whether a series can be the score without a setting that selects it."""
    return candidate.kind not in (Kind.PART, Kind.SETTING) and not candidate.first.needs_setting


def finalists(candidates: Field, *, has_ended: bool) -> Field:
    """Returns the series between which no rule decides. The choice is clear if `without_echoes` leaves one.

    Args:
        candidates: All the series so far.
        has_ended: Whether no more values will come. Until then, a single value may be the start of a curve.
    """
    field = [candidate for candidate in candidates if candidate.kind is not Kind.SETTING]
    by_source = [[candidate for candidate in field if candidate.source == source] for source in SOURCES]
    # A series that is labelled as training, or that may hold predictions, does not make its source the best.
    field = [candidate for of_source in by_source for candidate in _within_source(of_source, has_ended)]
    field = _prefer(field, lambda candidate: candidate.phase is not Phase.TRAINING)
    sound = [candidate for candidate in field if not _may_be_predictions(candidate)]
    if not sound:
        return field
    best = [candidate for candidate in sound if candidate.source == sound[0].source]
    lesser = [candidate for candidate in field if candidate not in best]
    return best + [other for other in lesser if any(_casts_doubt(other, leader) for leader in best)]


def without_echoes(field: Field) -> Field:
    """Returns the series that differ. Of those that agree, the longest, best labelled and most exact stays."""

    def rank(candidate: Candidate) -> tuple[float, ...]:
        phase = list(Phase).index(candidate.phase)
        return -len(candidate.values), SOURCES.index(candidate.source), phase, candidate.values[0].tolerance

    kept: Field = []
    for candidate in sorted(field, key=rank):
        if not any(_repeats(candidate, original) for original in kept):
            kept.append(candidate)
    return kept


def selected(candidates: Field, setting: str) -> Field:
    """Returns the series that `objective.series` names: the one of that name, or else those with all of its words."""
    words = setting.split()
    exact = [candidate for candidate in candidates if candidate.name.split() == words]
    return exact or [candidate for candidate in candidates if set(words) <= set(candidate.name.split())]


def _prefer(field: Field, is_preferred: Callable[[Candidate], bool]) -> Field:
    return [candidate for candidate in field if is_preferred(candidate)] or field


def _unbeaten(field: Field, beats: Callable[[Candidate, Candidate], bool]) -> Field:
    return _prefer(field, lambda loser: not any(beats(other, loser) for other in field if other is not loser))


def _may_be_predictions(candidate: Candidate) -> bool:
    return candidate.source in (CSV, JSON_LINES) and candidate.is_curve and not candidate.has_steps


def _casts_doubt(other: Candidate, best: Candidate) -> bool:
    """Returns whether a series from a lesser source has a claim too, unless it turns out to have the same values."""
    if _may_be_predictions(other):
        return True
    if best.source in (WANDB_LOG, WANDB_SUMMARY):  # a sweep's metric is the logged key by definition
        return False
    is_better_labelled = other.phase is Phase.VALIDATION and best.phase is Phase.UNLABELLED
    sums_it_up = other.kind is Kind.MEAN and len(other.values) < len(best.values)
    return other.kind is not Kind.BEST and (is_better_labelled or sums_it_up) and not is_a_copy(other, best)


def is_a_copy(other: Candidate, best: Candidate) -> bool:
    return abs(len(other.values) - len(best.values)) <= 1 and len(without_echoes([other, best])) == 1


def _within_source(field: Field, has_ended: bool) -> Field:
    """Returns the best series of one source, or none if its best are not whole."""
    field = [parts for parts in field if not any(_is_mean_of(other, parts) for other in field if other is not parts)]
    early = [candidate for candidate in field if has_ended and _came_before(candidate, field)]
    field = [candidate for candidate in field if candidate not in early and not _recalls(candidate, field)]
    inner = [candidate for candidate in field if _lies_within_epochs(candidate, field)]
    field = _in_best_phase(field, lambda candidate: is_whole(candidate) and candidate not in inner)
    # An unlabelled curve after one validation may be either the training loss or more of the same.
    began_with_validation = any(first.phase is Phase.VALIDATION and first.kind is Kind.PLAIN for first in early)
    if began_with_validation and all(candidate.phase is not Phase.VALIDATION for candidate in field):
        return []
    return _unbeaten(_unbeaten(field, _covers), _outlasts)


def _in_best_phase(field: Field, is_usable: Callable[[Candidate], bool]) -> Field:
    """Validation beats test and training. Even its parts beat an unlabelled series that is not a mean."""
    field = _prefer(field, lambda candidate: candidate.phase is not Phase.TRAINING)
    usable = [candidate for candidate in field if is_usable(candidate)]
    validation = [candidate for candidate in usable if candidate.phase is Phase.VALIDATION]
    if validation:
        # Unnumbered values may be folds, and an unlabelled mean may be theirs.
        may_be_folds = all(candidate.is_curve and not candidate.has_steps for candidate in validation)
        means = [mean for mean in usable if mean.kind is Kind.MEAN and not mean.is_curve and mean not in validation]
        return validation + (means if may_be_folds else [])
    tests = [candidate for candidate in usable if candidate.phase is Phase.TEST]
    if any(candidate.is_curve and candidate.kind is not Kind.BEST for candidate in tests):
        return tests  # a script that tests in every epoch has no other held-out data
    if any(candidate.phase is not Phase.UNLABELLED for candidate in field if candidate not in usable):
        return [candidate for candidate in usable if candidate.kind is Kind.MEAN or candidate.phase is Phase.TEST]
    return usable


def _is_mean_of(summary: Candidate, parts: Candidate) -> bool:
    """Returns whether each value of a series is the mean of the other's values that came since the one before."""
    if parts.is_by_epoch or len(parts.values) < 2 * len(summary.values) or not is_whole(summary):
        return False
    cuts = [0, *(bisect_left(parts.values, value.order, key=lambda part: part.order) for value in summary.values)]
    for value, (start, end) in zip(summary.values, pairwise(cuts), strict=True):
        numbers = [part.number for part in parts.values[start:end]]
        tolerance = value.tolerance + parts.values[0].tolerance
        if len(numbers) < 2 or not all(map(math.isfinite, numbers)) or max(numbers) - min(numbers) <= 10 * tolerance:
            return False  # values that hardly differ have any of them as their mean
        if not abs(statistics.fmean(numbers) - value.number) <= tolerance:
            return False
    return True


def _came_before(candidate: Candidate, field: Field) -> bool:
    """Returns whether a series is a single value from before a curve began, as a banner or a first check is."""
    starts = [other.values[0].order for other in field if other.is_curve]
    return not candidate.is_curve and bool(starts) and candidate.values[0].order < min(starts)


def _recalls(single: Candidate, field: Field) -> bool:
    """Returns whether a single value is a curve's last or best again. Its label then only says what the curve is."""
    value = single.values[0]
    if single.is_curve or value.tolerance > abs(value.number) * TELLING_PRECISION or value.number in (0, 1, 100):
        return False
    curves = [other.values for other in field if other.is_curve and is_whole(other) and other.phase is Phase.UNLABELLED]
    return any(_agree(value, end) for values in curves for end in (values[-1], min(values), max(values)))


def _lies_within_epochs(candidate: Candidate, field: Field) -> bool:
    """Returns whether an unnumbered series has several values for each of another's epochs, as batches have."""
    by_epoch = [
        len(other.values) for other in field if other.is_by_epoch and other.is_curve and other.kind is not Kind.BEST
    ]
    return not candidate.has_steps and bool(by_epoch) and len(candidate.values) >= 2 * max(by_epoch)


def _covers(winner: Candidate, loser: Candidate) -> bool:
    """Returns whether a series sums up what another gives in pieces."""
    if loser.kind is Kind.BEST:
        return winner.kind is not Kind.BEST and not _has_other_epochs(loser, winner)
    if winner.kind in (Kind.BEST, Kind.BATCH):
        return False
    if loser.kind is Kind.BATCH:
        return winner.phase is loser.phase or loser.phase is Phase.UNLABELLED
    if loser.kind is Kind.BAR:
        if winner.phase is Phase.TEST and loser.phase is Phase.UNLABELLED:
            return winner.values[0].order > loser.values[0].order
        is_enough = winner.is_curve or not loser.is_curve or (REDRAWN in loser.first.words and not winner.has_steps)
        return is_enough and winner.phase is loser.phase and winner.kind is not Kind.BAR
    may_be_pieces = loser.kind is Kind.PLAIN and (not loser.has_steps or loser.first.sample == winner.first.sample)
    return winner.kind is Kind.MEAN and may_be_pieces and loser.phase in (winner.phase, Phase.UNLABELLED)


def _has_other_epochs(candidate: Candidate, curve: Candidate) -> bool:
    """Returns whether a line takes the place of a curve's own at some epochs, so that neither has them all."""
    if candidate.source != PRINTED or not candidate.is_by_epoch or not curve.is_by_epoch:
        return False
    epochs = {reading.epoch for reading in curve.readings}
    return any(reading.epoch not in epochs for reading in candidate.readings if reading.epoch)


def _outlasts(curve: Candidate, single: Candidate) -> bool:
    """Returns whether a curve beats a single value, such as a last line about the test set."""
    if not curve.is_curve or single.is_curve or single.kind is Kind.MEAN or curve.kind is Kind.BEST:
        return False
    if single.values[0].order < curve.values[0].order:
        return True
    # An unlabelled curve may be from training, and then a last evaluation is all that counts.
    is_an_evaluation = single.phase is Phase.TEST or single.whole is not None
    may_be_a_summary = curve.whole is not None and single.has_steps != curve.has_steps
    may_be_folds = not curve.has_steps and curve.first.counters and not single.first.counters
    if (curve.phase is Phase.UNLABELLED and is_an_evaluation) or may_be_a_summary or may_be_folds:
        return False
    return not _has_other_epochs(single, curve)


def _repeats(echo: Candidate, original: Candidate) -> bool:
    """Returns whether all of a series' values are among another's, in order, as far as their digits go."""
    remaining = iter(original.values)
    return all(any(_agree(value, other) for other in remaining) for value in echo.values)


def _agree(first: Value, second: Value) -> bool:
    if not math.isfinite(first.number):
        return repr(first.number) == repr(second.number)
    return abs(first.number - second.number) <= max(first.tolerance, second.tolerance) * (1 + 1e-6)
