"""A search by population-based training as every view shows it: who descends from whom, and the winner's schedule."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tuner.core.progress import START
from tuner.core.states import TrialState
from tuner.record.state import RunState
from tuner.record.text import counted, listed, one_line
from tuner.record.trials import TrialRecord
from tuner.spec.files.references import MISSING
from tuner.spec.settings.amounts import parse_length
from tuner.views.analysis.values import TrialValues

MIN_COMPARED = 3  # evaluations, since a coarse score may well be the same once or twice


@dataclass(frozen=True)
class Stage:
    """A part of a model's training, which has these values from `at` until the next stage."""

    trial: int
    at: float
    params: dict[str, Any]


@dataclass(frozen=True)
class Branch:
    """A trial in the family tree. It starts from its parent's state at `start`, and has trained as far as `end`."""

    trial: int
    parent: int | None
    start: float
    end: float
    state: TrialState
    score: float | None


@dataclass(frozen=True)
class Population:
    """The family tree of a search, and the way through it that made the winner."""

    unit: str  # of every position: epochs, steps, examples or seconds
    branches: list[Branch]  # one for each trial
    schedule: list[Stage]  # of the winner, from its first ancestor to itself
    fixed: dict[str, str]  # why each key is not mutated, for those that are not


def has_population(state: RunState) -> bool:
    """Returns whether the run is one of population-based training."""
    return any(driver.settings.get("search", {}).get("method") == "pbt" for driver in state.drivers)


def schedule_unit(state: RunState) -> str:
    """Returns the unit of `search.exploit_every`, or else that of the length."""
    every = state.drivers[-1].settings["search"].get("exploit_every")
    length = next((trial.origin.loop["length"] for trial in state.trials.values()), None)
    return parse_length(every or length).unit


def schedule_of(state: RunState, trial: TrialRecord) -> list[Stage]:
    """Returns the values with which the trial's model was trained, stage by stage."""
    unit = schedule_unit(state)
    ancestors = trial.current.ancestors
    numbers = [*(ancestor.trial for ancestor in ancestors), trial.number]
    starts = [START, *(ancestor.until for ancestor in ancestors)]
    values = TrialValues(state)
    stages = []
    for number, at in zip(numbers, starts, strict=True):
        # An entry of `runs` leaves to the base some keys that its forks have set.
        params = {key: values.get(state.trial(number), key) for key in trial.params}
        stages.append(Stage(number, at[unit], {key: value for key, value in params.items() if value is not MISSING}))
    return stages


def _branch(trial: TrialRecord, unit: str) -> Branch:
    parent, start = trial.current.ancestors[-1] if trial.current.ancestors else (None, START)
    return Branch(trial.number, parent, start[unit], trial.current.at[unit], trial.state, trial.score)


def _fixed_keys(state: RunState) -> dict[str, str]:
    space = state.drivers[-1].space
    return {space[name]["label"]: reason for name, reason in state.why_fixed.items() if reason and name in space}


def population_of(state: RunState) -> Population | None:
    """Returns the run's population, or None if it has another method."""
    if not has_population(state):
        return None
    unit = schedule_unit(state)
    winner = state.winner()
    return Population(
        unit=unit,
        branches=[_branch(trial, unit) for trial in state.trials.values()],
        schedule=schedule_of(state, winner) if winner else [],
        fixed=_fixed_keys(state),
    )


def _have_forks_no_effect(state: RunState) -> bool:
    """Returns whether every fork has given exactly the metrics that its parent went on to give."""
    compared = 0
    for fork in state.trials.values():
        if fork.current.ancestors:
            parent = state.trials[fork.current.ancestors[-1].trial]
            pairs = list(zip(fork.current.evaluations, parent.current.evaluations, strict=False))
            for own, theirs in pairs[fork.current.inherited :]:
                if own.metrics != theirs.metrics:
                    return False
                compared += 1
    return compared >= MIN_COMPARED


def population_sentences(state: RunState, winner: TrialRecord) -> list[str]:
    """Returns what there is to say about the winner's descent, and about the keys that are not mutated."""
    sentences = []
    if ancestors := [str(ancestor.trial) for ancestor in winner.current.ancestors]:
        whom = f"trial{'s' * (len(ancestors) > 1)} {listed(ancestors)}"
        sentences.append(
            f"The winner descends from {whom}, so its values are the last of {counted(len(ancestors) + 1, 'stage')}. "
            "`tuner train` replays them all."
        )
    if _have_forks_no_effect(state):
        sentences.append(
            "Every fork scored exactly as its parent did, so the mutated values seem to have no effect. "
            "Read them from the config in each pass of training."
        )
    return sentences + [one_line(f"{key} is not mutated: {why}.", 300) for key, why in _fixed_keys(state).items()]
