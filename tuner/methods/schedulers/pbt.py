"""Population-based training (Jaderberg et al. 2017), in which no worker waits for another.

A member of the population is a chain of trials: one that trails is pruned, and a fork of a leader takes its place.
A generation is one interval of `search.exploit_every`. Trials are compared only at the end of the same generation.
"""

from __future__ import annotations

import random
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tuner.core.decisions import Decision
from tuner.core.seeds import derived_seed
from tuner.core.states import Cause, TrialState
from tuner.methods.limits import Limits
from tuner.methods.schedulers.base import Action, Backlog, Fork, Resume, Scheduler, SchedulingContext, StartTrial
from tuner.methods.schedulers.mutation import Mutator
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord

TRUNCATION = 0.25  # this share of a generation is replaced, by forks of the same share at its top


@dataclass
class _Course:
    """How far a trial has come."""

    wipes: int  # how often it had been started again when this was made
    evaluations: int = 0  # that have been read
    generation: int = 0  # the latest that it has finished
    resumed_in: int = 0  # that number when it last got a worker
    ranked_in: list[int] = field(default_factory=list)  # the generations that it has finished by its own training


class PopulationBasedTraining(Scheduler):
    """Gives each free worker the member that is furthest behind, or a fork in its place if it trails.

    Args:
        state: The run.
        limits: Its limits, with the `search` block.
        mutator: Gives forks their values.
    """

    needs_pauses = True

    def __init__(self, state: RunState, limits: Limits, mutator: Mutator) -> None:
        self.mutator = mutator
        self._state = state
        self._limits = limits
        self._search = limits.search
        self._members: dict[int, TrialRecord] = {}  # the trials that have neither crashed nor been pruned
        self._courses: dict[int, _Course] = {}
        # Sort keys, by generation and by trial. A replaced trial keeps its place, or the next worst would follow it.
        self._results: dict[int, dict[int, tuple[Any, ...]]] = defaultdict(dict)

    def observe(self, trial: TrialRecord) -> None:
        if trial.state.has_crashed or trial.state is TrialState.PRUNED:
            self._members.pop(trial.number, None)
        else:
            self._members[trial.number] = trial
        wipes = trial.times_wiped(0)
        course = self._courses.setdefault(trial.number, _Course(wipes))
        if course.wipes != wipes:
            for generation in course.ranked_in:
                del self._results[generation][trial.number]
            course = self._courses[trial.number] = _Course(wipes)
        repeat = trial.current
        for evaluation in repeat.evaluations[course.evaluations :]:
            course.evaluations += 1
            generation = self._search.generation(evaluation.at, course.evaluations)
            if generation <= course.generation:
                continue
            course.generation = generation
            if course.evaluations > repeat.inherited:
                course.ranked_in.append(generation)
                self._results[generation][trial.number] = self._sort_key(trial, course.evaluations)
        if trial.state is not TrialState.RUNNING:
            course.resumed_in = course.generation

    def on_result(self, trial: TrialRecord, context: SchedulingContext) -> Decision | None:
        generation = self._generation(trial)
        if not context.can_pause or generation <= self._courses[trial.number].resumed_in:
            return None
        waiting = (member for member in self._members.values() if member.state is TrialState.PAUSED)
        is_anothers_turn = self._has_vacancy() or any(self._generation(member) <= generation for member in waiting)
        if is_anothers_turn or self.mutator.unprobed(trial, trial.current.at) or self._replacement(trial):
            return Decision.pause(f"at the end of generation {generation}", Cause.RUNG)
        return None

    def next_action(self, backlog: Backlog, context: SchedulingContext) -> Action | None:
        is_filling_up = len(self._state.trials) < self._search.population or (self._has_vacancy() and not self._results)
        if backlog.can_start_trial and (is_filling_up or backlog.has_listed_runs):
            return StartTrial()
        if self._has_vacancy() and (fork := self._fork_for_vacancy()):
            return fork
        paused = sorted(
            [*backlog.waiting, *backlog.at_rungs], key=lambda trial: (self._generation(trial), trial.number)
        )
        if not paused:
            return None
        # A trial is judged as late as can be, when most is known, but before the leaders have moved on.
        for trial in paused:
            if self._generation(trial) == self._generation(paused[0]) and (fork := self._replacement(trial)):
                return fork
        return Resume(paused[0])

    def _generation(self, trial: TrialRecord) -> int:
        return self._courses[trial.number].generation

    def _sort_key(self, trial: TrialRecord, evaluations: int) -> tuple[Any, ...]:
        """Ranks the trial as it is after this many evaluations, and not by its best, since a fork gets that state."""
        objective = self._state.objective
        latest = trial.current.evaluations[max(0, evaluations - objective.window) : evaluations]
        scores = [evaluation.score for evaluation in latest if evaluation.score is not None]
        has_no_score, badness = objective.sort_key(fmean(scores) if scores else None)
        return has_no_score, bool(self._state.tradeoffs.unmet(latest[-1].metrics or {})), badness

    def _has_vacancy(self) -> bool:
        """Returns whether the population lacks a member. Code that keeps crashing gets one refill a generation."""
        population = self._search.population
        crashes = self._state.counts[TrialState.FAILED] + self._state.counts[TrialState.DIVERGED]
        may_refill = crashes <= population * (1 + len(self._results))
        return len(self._members) < population and may_refill and self._limits.trials_left > 0

    def _ranked(self, generation: int) -> tuple[list[int], int]:
        """Returns the trials that have finished a generation, with the best first, and how many count as each end."""
        results = self._results.get(generation, {})
        ranked = sorted(results, key=lambda number: (results[number], number))
        return ranked, max(1, round(TRUNCATION * len(ranked)))

    def _replacement(self, trial: TrialRecord) -> Fork | None:
        """Returns the fork that takes the trial's place, if it trails in its last generation that enough have ended."""
        if self._limits.trials_left <= 0:
            return None
        for generation in reversed(self._courses[trial.number].ranked_in):
            results = self._results[generation]
            if len(results) < max(2, self._search.population / 2):
                continue
            ranked, count = self._ranked(generation)
            if trial.number not in ranked[-count:]:
                return None
            return self._fork([number for number in ranked[:count] if results[number] < results[trial.number]], trial)
        return None

    def _fork_for_vacancy(self) -> Fork | None:
        training = [member for member in self._members.values() if not member.state.is_finished]
        ranked, count = self._ranked(min(map(self._generation, training), default=0))
        return self._fork([number for number in ranked if number in self._members][:count], None)

    def _fork(self, leaders: list[int], replaced: TrialRecord | None) -> Fork | None:
        members = [self._members[number] for number in leaders if number in self._members]
        # The checkpoint of a member that has finished is at the end, if it is kept at all.
        parents = [member for member in members if member.can_fork and not member.state.is_finished]
        parents = [parent for parent in parents if self.mutator.mutable(parent)]
        if not parents:
            return None
        rng = random.Random(derived_seed(self._search.seed, "fork", self._state.next_number))
        parent = rng.choice(parents)
        candidate = self.mutator.mutated(parent, rng)
        return Fork(parent, candidate, replaced) if candidate else None
