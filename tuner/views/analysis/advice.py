"""What to try next, where a run gives grounds for it. Each sentence states the numbers that it rests on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from tuner.core.states import Cause, TrialState
from tuner.record.state import RunState
from tuner.record.text import listed, one_line, score_text, value_text
from tuner.record.trials import TrialRecord
from tuner.spec.files.scalars import is_number
from tuner.views.analysis import MIN_CRASHES, MIN_TRIALS
from tuner.views.analysis.idle_cards import why_idle
from tuner.views.analysis.parameters import Parameter
from tuner.views.analysis.summary import Analysis

LEADERS = 3
EDGE_WIDTH = 0.1  # as a share of the range, on its own scale
MAX_CHANCE = 0.01  # that a region's trials would all have crashed if crashes struck at random
MIN_EVALUATIONS = 4
MIN_LATE_GAIN = 0.02  # as a share of all that the winner gained


@dataclass(frozen=True)
class Advice:
    """A few sentences, and the command that acts on them if there is one."""

    text: str
    command: str | None = None


def _leaders(state: RunState) -> list[TrialRecord]:
    """Returns the best few trials, with any that tie with them. It is empty if they do not stand out."""
    scored = [trial for trial in state.ranked() if trial.score is not None]
    if len(scored) < MIN_TRIALS:
        return []
    last_score = scored[LEADERS - 1].score
    tied = [trial for trial in scored[LEADERS:] if trial.score == last_score]
    leaders = scored[:LEADERS] + tied
    if len(leaders) > len(scored) / 2:
        return []
    return leaders


class _Edge(NamedTuple):
    """One end of a range, or of numeric choices."""

    is_upper: bool
    where: str  # in words


def _edge_of_choices(options: list[Any], values: list[float]) -> _Edge | None:
    """Returns the end of the options that all the values are, if there is one."""
    if len(options) < 3 or not all(map(is_number, options)):
        return None
    if set(values) == {max(options)}:
        return _Edge(is_upper=True, where="the highest of its choices")
    if set(values) == {min(options)}:
        return _Edge(is_upper=False, where="the lowest of its choices")
    return None


def _edge_of_range(dimension: dict[str, Any], values: list[float]) -> _Edge | None:
    """Returns the end of the range that all the values are at or near, if there is one."""
    low = dimension["low"]
    high = dimension["high"]
    if low == high or min(values) < low or max(values) > high:
        return None
    scale = math.log if dimension["log"] else float
    positions = [(scale(value) - scale(low)) / (scale(high) - scale(low)) for value in values]
    span = f"its range ({value_text(low)} to {value_text(high)})"
    for is_upper, end, word in ((True, high, "upper"), (False, low, "lower")):
        if set(values) == {end}:
            return _Edge(is_upper, f"at the {word} edge of {span}")
        if all(abs(position - is_upper) <= EDGE_WIDTH for position in positions):
            return _Edge(is_upper, f"near the {word} edge of {span}")
    return None


def _improves_towards(analysis: Analysis, parameter: Parameter, best: TrialRecord, *, is_upper: bool) -> bool:
    """Returns whether the model has the score still rising at the edge. A sampler also parks idle parameters there."""
    width = EDGE_WIDTH
    if parameter.options:
        width = 1 / (len(set(parameter.values.values())) - 1)
    return analysis.importance.rises_towards(parameter, best.number, is_upper=is_upper, width=width)


def _at_an_edge(analysis: Analysis, parameter: Parameter, leaders: list[TrialRecord]) -> Advice | None:
    state = analysis.state
    if not parameter.is_ordered or not leaders:
        return None
    if any(trial.number not in parameter.values for trial in leaders):
        return None
    values = sorted(parameter.values[trial.number] for trial in leaders)
    if parameter.numbers:
        values = [parameter.numbers[int(index)] for index in values]
    dimension = state.space[parameter.id]
    if "options" in dimension:
        edge = _edge_of_choices(dimension["options"], values)
    else:
        edge = _edge_of_range(dimension, values)
    if edge is None:
        return None
    from tuner.views.analysis.widening import widening_command  # it imports YAML and the search space

    is_upper, where = edge
    command = widening_command(state, parameter.id, is_upper=is_upper)
    if command is None or not _improves_towards(analysis, parameter, leaders[0], is_upper=is_upper):
        return None

    texts = list(dict.fromkeys(map(value_text, values)))
    which = f"of {listed(texts)}" if len(texts) <= LEADERS else f"from {texts[0]} to {texts[-1]}"
    return Advice(
        f"The {len(leaders)} best trials have {one_line(parameter.label)} {which}, {where}. "
        "Better values may lie beyond it, if the task allows them. This resumes the run with a wider range:",
        command,
    )


def _crashing_regions(parameter: Parameter, crashed: list[int], fine: list[int]) -> Iterator[tuple[str, list[int]]]:
    """Yields the options, or the ends of the range, in which no trial has worked, each with the trials that crashed."""
    values = parameter.values
    working = {values[number] for number in fine}
    if parameter.options:
        for index in sorted({values[number] for number in crashed} - working):
            yield f"= {parameter.text(index)}", [number for number in crashed if values[number] == index]
        return
    highest = max(working)
    above = [number for number in crashed if values[number] > highest]
    if above:
        nearest = min(values[number] for number in above)
        yield f"of {_rounded_into(nearest, highest)} or more", above
    lowest = min(working)
    below = [number for number in crashed if values[number] < lowest]
    if below:
        nearest = max(values[number] for number in below)
        yield f"of {_rounded_into(nearest, lowest)} or less", below


def _rounded_into(value: float, towards: float) -> str:
    """Returns a short number from `value` up to, but without, `towards`, so that rounding moves no trial across it."""
    if isinstance(value, int):
        return str(value)
    rounding = math.floor if towards < value else math.ceil
    for digits in range(3, 15):
        unit = 10.0 ** (math.floor(math.log10(abs(value) or 1)) - digits + 1)
        text = f"{rounding(round(value / unit, 6)) * unit:.{digits + 3}g}"
        if (float(text) - towards) * (value - towards) > 0:
            return text
    return repr(value)


def _always_crashes(state: RunState, parameter: Parameter) -> Iterator[Advice]:
    crashed = [number for number in parameter.values if state.trials[number].state.has_crashed]
    fine = [number for number in parameter.values if not state.trials[number].state.has_crashed]
    if len(fine) < MIN_CRASHES:
        return
    for region, numbers in _crashing_regions(parameter, crashed, fine):
        chance = math.comb(len(crashed), len(numbers)) / math.comb(len(parameter.values), len(numbers))
        if len(numbers) >= MIN_CRASHES and chance < MAX_CHANCE:
            endings = " or ".join(sorted({state.trials[number].state for number in numbers}))
            yield Advice(
                f"All {len(numbers)} trials with {one_line(parameter.label)} {region} {endings}. "
                "Leaving that out of the space would save their time."
            )


def _differences(values: list[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(values)]


def _is_rising(scores: list[float]) -> bool:
    """Returns whether the last quarter of a curve is above the quarter before it, by more than its noise."""
    quarter = max(1, len(scores) // 4)
    largest = max(map(abs, scores)) or 1
    scores = [score / largest for score in scores]  # or the sums could overflow
    rise = fmean(scores[-quarter:]) - fmean(scores[-2 * quarter : -quarter])
    # Second differences take a smooth trend out, and have six times the variance of the noise.
    bends = _differences(_differences(scores[-max(2 * quarter, MIN_EVALUATIONS) :]))
    noise = math.hypot(*bends) / math.sqrt(6 * len(bends))
    return rise > 3 * noise * math.sqrt(2 / quarter)


def _still_improving(state: RunState) -> Advice | None:
    winner = state.winner()
    if winner is None or winner.state is not TrialState.COMPLETED or winner.cause is Cause.STOPPED:
        return None
    objective = state.objective
    repeat = winner.repeats[state.best_repeat(winner)]
    scores = [objective.signed(score) for score in repeat.scores if score is not None]
    if len(scores) < MIN_EVALUATIONS:
        return None
    early = len(scores) * 3 // 4
    before = max(scores[:early])
    best = max(scores)
    has_gained = best - before > MIN_LATE_GAIN * min(best - min(scores), abs(scores[-1]))
    peaks_at_the_end = scores.index(best) >= 0.9 * (len(scores) - 1)
    if not (has_gained and peaks_at_the_end and _is_rising(scores)):
        return None
    longer = "Training for longer" if winner.is_open_ended else "A longer loop.length, under a new --name,"
    return Advice(
        f"The winner was still improving: its best {one_line(objective.metric)} went from "
        f"{score_text(objective.signed(before))} after {early} evaluations to "
        f"{score_text(objective.signed(best))} after {len(scores)}. {longer} may do better."
    )


def advice(analysis: Analysis) -> list[Advice]:
    """Returns advice on ranges that end too soon, a winner that trained too briefly, crashes and idle cards."""
    state = analysis.state
    leaders = _leaders(state)
    found = [_at_an_edge(analysis, parameter, leaders) for parameter in analysis.parameters]
    found.append(_still_improving(state))
    for parameter in analysis.parameters:
        found += _always_crashes(state, parameter)
    if idle := why_idle(state):
        found.append(Advice(idle))
    return [piece for piece in found if piece]
