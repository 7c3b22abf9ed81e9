"""The rules that pick a command's score among its series. Each rule narrows the field, or leaves it as it is."""

from __future__ import annotations

import math
from collections.abc import Callable

from tuner.runners.command.log_files.watcher import CSV, JSON_LINES, TENSORBOARD
from tuner.runners.command.scores.candidates import Candidate
from tuner.runners.command.scores.readings import PRINTED, Kind, Phase
from tuner.runners.command.startup.tuner_connection import LIGHTNING, MLFLOW, REPORT, WANDB_LOG, WANDB_SUMMARY

SOURCES = (REPORT, WANDB_LOG, MLFLOW, LIGHTNING, TENSORBOARD, CSV, JSON_LINES, WANDB_SUMMARY, PRINTED)  # best first
FILE_SOURCES = (TENSORBOARD, CSV, JSON_LINES)
TELLING_PRECISION = 1e-3  # relative; numbers with fewer digits are too often equal by chance


def _prefer(field: list[Candidate], is_preferred: Callable[[Candidate], bool]) -> list[Candidate]:
    return [candidate for candidate in field if is_preferred(candidate)] or field


def _unbeaten(field: list[Candidate], beats: Callable[[Candidate, Candidate], bool]) -> list[Candidate]:
    return _prefer(field, lambda loser: not any(beats(other, loser) for other in field if other is not loser))


def is_whole(candidate: Candidate) -> bool:
    """Returns whether a series can be the score without a setting that selects it."""
    return candidate.kind not in (Kind.PART, Kind.SETTING) and not candidate.first.needs_setting


def source_rank(candidate: Candidate) -> int:
    """Returns the place of a series' source. Rows without a step may be predictions, and are no better than text."""
    if candidate.source in (CSV, JSON_LINES) and candidate.is_curve and not candidate.has_steps:
        return SOURCES.index(PRINTED)
    return SOURCES.index(candidate.source)


def _from_best_source(field: list[Candidate]) -> list[Candidate]:
    """A source counts only for a series that could win, so logged folds do not beat a printed mean."""
    ranks = [source_rank(each) for each in field if is_whole(each) and each.phase is not Phase.TRAINING]
    return _prefer(field, lambda candidate: source_rank(candidate) == min(ranks, default=None))


def _came_before(candidate: Candidate, field: list[Candidate]) -> bool:
    """Returns whether a series is a single value from before a curve began, as a banner or a first check is."""
    if candidate.is_curve:
        return False
    curves = [other for other in field if other.is_curve and other.source == candidate.source]
    return bool(curves) and all(candidate.span[0] < curve.span[0] for curve in curves)


def _sums_up(single: Candidate, field: list[Candidate]) -> bool:
    """Returns whether a single value is a curve's last or best again. Its label then only says what the curve is."""
    value, tolerance = single.values[0]
    if single.is_curve or tolerance > abs(value) * TELLING_PRECISION or value in (0, 1, 100):
        return False
    curves = [other.values for other in field if other.is_curve and is_whole(other) and other.phase is Phase.UNLABELLED]
    return any(_agree(single.values[0], end) for values in curves for end in (values[-1], min(values), max(values)))


def _in_best_phase(field: list[Candidate]) -> list[Candidate]:
    """Validation beats test and training, even if it has only parts: the search then stops and says so."""
    field = _prefer(field, lambda candidate: candidate.phase is not Phase.TRAINING)
    validation = [candidate for candidate in field if candidate.phase is Phase.VALIDATION]
    if any(map(is_whole, validation)):
        return validation
    held_out = validation or [each for each in field if each.phase is Phase.TEST and each.kind is Kind.PART]
    if held_out:
        return _prefer(field, lambda each: each in held_out or each.kind is Kind.MEAN or each.phase is Phase.TEST)
    return field


def _covers(winner: Candidate, loser: Candidate) -> bool:
    """Returns whether a series sums up what another gives in pieces."""
    if loser.kind is Kind.BEST:
        return winner.kind is not Kind.BEST and not _has_other_epochs(loser, winner)
    if winner.kind in (Kind.BEST, Kind.BATCH):
        return False
    if loser.kind is Kind.BATCH:
        return winner.phase is loser.phase or loser.phase is Phase.UNLABELLED
    if loser.kind is Kind.BAR and (winner.is_curve or not loser.is_curve):
        is_better_labelled = winner.phase is Phase.TEST and loser.phase is Phase.UNLABELLED
        return is_better_labelled or (winner.phase is loser.phase and winner.kind is not Kind.BAR)
    return winner.kind is Kind.MEAN and loser.kind is Kind.PLAIN and not loser.has_steps


def _has_other_epochs(candidate: Candidate, curve: Candidate) -> bool:
    """Returns whether a line takes the place of a curve's own at some epochs, so that neither has them all."""
    if not candidate.is_by_epoch or not curve.is_by_epoch:
        return False
    epochs = {position[0] for position in curve.positions}
    return any(position[0] not in epochs for position in candidate.positions if position[0] > 0)


def _outlasts(curve: Candidate, single: Candidate) -> bool:
    """Returns whether a curve beats a single value, such as a last line about the test set."""
    if not curve.is_curve or single.is_curve or single.kind is Kind.MEAN or curve.kind is Kind.BEST:
        return False
    if single.span[0] < curve.span[0]:
        return True
    # Unlabelled values at steps within an epoch are most often the training loss.
    may_be_training = curve.phase is Phase.UNLABELLED and not curve.is_by_epoch and curve.has_steps
    return not (may_be_training and single.phase is Phase.TEST) and not _has_other_epochs(single, curve)


def _repeats(echo: Candidate, original: Candidate) -> bool:
    """Returns whether all of a series' values are among another's, in order, as far as their digits go."""
    remaining = iter(original.values)
    return all(any(_agree(value, other) for other in remaining) for value in echo.values)


def _agree(first: tuple[float, float], second: tuple[float, float]) -> bool:
    if not math.isfinite(first[0]):
        return repr(first[0]) == repr(second[0])
    return abs(first[0] - second[0]) <= max(first[1], second[1]) * (1 + 1e-6)


def without_echoes(field: list[Candidate]) -> list[Candidate]:
    """Returns the series that differ. Of those that give the same values, the longest and most exact stays."""
    kept: list[Candidate] = []
    for candidate in sorted(field, key=lambda each: (-len(each.values), each.values[0][1])):
        if not any(_repeats(candidate, original) for original in kept):
            kept.append(candidate)
    return kept


def finalists(candidates: list[Candidate], *, has_ended: bool) -> list[Candidate]:
    """Returns the series between which no rule decides. The choice is clear if `without_echoes` leaves one.

    Args:
        candidates: All the series so far.
        has_ended: Whether no more values will come. Until then, a single value may be the start of a curve.
    """
    field = _from_best_source([candidate for candidate in candidates if candidate.kind is not Kind.SETTING])
    early = [candidate for candidate in field if has_ended and _came_before(candidate, field)]
    field = _in_best_phase(
        [candidate for candidate in field if candidate not in early and not _sums_up(candidate, field)]
    )
    # An unlabelled curve after one validation may be either the training loss or more of the same.
    began_with_validation = any(each.phase is Phase.VALIDATION and each.kind is Kind.PLAIN for each in early)
    if began_with_validation and all(candidate.phase is not Phase.VALIDATION for candidate in field):
        return []
    field = [candidate for candidate in field if is_whole(candidate)]
    return _unbeaten(_unbeaten(field, _covers), _outlasts)


def selected(candidates: list[Candidate], setting: str) -> list[Candidate]:
    """Returns the series that `objective.series` names: the one of that name, or else those with all of its words."""
    words = setting.split()
    exact = [candidate for candidate in candidates if candidate.name.split() == words]
    return exact or [candidate for candidate in candidates if set(words) <= set(candidate.name.split())]
