"""Plays a search in simulated time. The planner, the loop and the reporter are the real ones, and training is not."""

from __future__ import annotations

import heapq
import itertools
import math
import os
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from tuner.core.decisions import COMPLETED, Decision, Outcome
from tuner.core.files import SavedFile, trial_folder
from tuner.core.progress import Progress
from tuner.core.states import AttemptKind, TrialState
from tuner.core.steps import rate_name
from tuner.engine.loop import DirectLink, DriverLoop
from tuner.errors import InputError, suggest
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Report
from tuner.planning.planner import Planner
from tuner.planning.resume_compatibility import driver_event
from tuner.record.events import Event, FinalEvaluated, KeysProbed
from tuner.record.state import RunState
from tuner.record.values import copied
from tuner.runners.reporter import Reporter
from tuner.secrets.placeholders import reveal
from tuner.spec.search_file import SearchFile, load_search
from tuner.views.model.formats import simulation_json

Score = Callable[[int, dict[str, Any], int], float | Mapping[str, float]]
Seconds = Callable[[dict[str, Any]], float]
Training = Generator[float, None, None]  # yields the seconds that pass before it goes on


@dataclass(order=True)
class _Wakeup:
    """The moment at which a simulated worker next does something."""

    time: float
    turn: int  # breaks ties
    slot: int = field(compare=False)
    training: Training = field(compare=False)


class SimulatedExecutor:
    """Runs attempts on a clock of its own, with functions in the place of training.

    Args:
        spec: The search file.
        score: Gives the score of a trial's number and config at an evaluation, counted from 1.
        workers: How many trials run at once.
        seconds: Gives the time that a config trains between two evaluations.
    """

    def __init__(self, spec: SearchFile, score: Score, workers: int, seconds: Seconds | None = None) -> None:
        self.now = 0.0
        self._spec = spec
        self._score = score
        self._workers = min(workers, spec.settings.search.concurrency or workers)
        self._seconds = seconds

    def execute(self, loop: DriverLoop) -> None:
        loop.planner.on_pool_changed(self._workers)
        free = list(range(self._workers))
        wakeups: list[_Wakeup] = []
        turns = itertools.count(1)
        while True:
            while free and (attempt := loop.planner.next_attempt(free[-1])):
                heapq.heappush(wakeups, _Wakeup(self.now, -next(turns), free.pop(), self._run(loop, attempt)))
            if not wakeups:
                return
            wakeup = heapq.heappop(wakeups)
            self.now = wakeup.time
            seconds = next(wakeup.training, None)
            if seconds is None:
                free.append(wakeup.slot)
            else:
                heapq.heappush(wakeups, _Wakeup(self.now + seconds, next(turns), wakeup.slot, wakeup.training))

    def _run(self, loop: DriverLoop, attempt: Attempt) -> Training:
        self._check_units(attempt)
        link = DirectLink(loop, attempt)
        reporter = Reporter(attempt, self._spec.settings, link)
        outcome = COMPLETED
        if attempt.kind is AttemptKind.TRAIN:
            outcome = yield from self._train(attempt, reporter)
        if attempt.kind is AttemptKind.PROBE:  # there is no model for a key to shape
            reporter.record(KeysProbed, why_fixed=dict.fromkeys(attempt.variants))
        elif outcome.state not in (TrialState.PAUSED, TrialState.DIVERGED):
            reporter.record(FinalEvaluated, metrics={})
        link.deliver(Report(outcome=outcome))

    def _train(self, attempt: Attempt, reporter: Reporter) -> Generator[float, None, Outcome]:
        length = attempt.loop.length
        interval = attempt.loop.evaluate_every.value
        pace = self._seconds_per_unit(attempt)
        weights = SavedFile(str(attempt.repeat), size=0)
        keeps_checkpoints = self._spec.settings.search.method == "pbt"
        if keeps_checkpoints:
            reporter.can_resume()
        reporter.skip_to(len(attempt.recorded))
        while True:
            before = reporter.evaluations * interval
            done = min((reporter.evaluations + 1) * interval, length.value)
            yield (done - before) * pace
            metrics = self._metrics(attempt, reporter.evaluations + 1)
            counters: dict[str, Any] = {"steps": reporter.evaluations + 1, "seconds": done * pace, length.unit: done}
            at = Progress(**counters, fraction=done / length.value)
            if length.has_passed(at):
                at = replace(at, fraction=1.0)
            rate = metrics.get(rate_name(metrics) or "")
            checkpoint = None
            if keeps_checkpoints:
                checkpoint = SavedFile(f"{trial_folder(attempt.number)}/{reporter.evaluations}", size=0)
            if decision := reporter.report(metrics, at, save_weights=lambda: weights, checkpoint=checkpoint, rate=rate):
                return _as_simulated(decision, reporter.latest_score)
            if at.is_complete:
                return COMPLETED

    def _metrics(self, attempt: Attempt, evaluation: int) -> dict[str, float]:
        metric = self._spec.settings.objective.metric
        result = self._score(attempt.number, reveal(copied(attempt.config)), evaluation)
        if not isinstance(result, Mapping):
            return {metric: float(result)}
        if metric not in result:
            raise InputError(f"score returned no {metric!r}. {suggest(metric, map(str, result))}")
        return {name: float(value) for name, value in result.items()}

    def _check_units(self, attempt: Attempt) -> None:
        search = self._spec.settings.search
        plateau = self._spec.settings.plateau
        unit = attempt.loop.length.unit
        amounts = {
            ("loop", "evaluate_every"): attempt.loop.evaluate_every,
            ("search", "budget"): search.budget,
            ("search", "exploit_every"): search.exploit_every,
            ("search", "halving", "first"): search.halving and search.halving.first,
            ("search", "halving", "last"): search.halving and search.halving.last,
            ("plateau", "after"): plateau and plateau.after,
        }
        for path, amount in amounts.items():
            if not amount or not amount.value or amount.unit == unit:
                continue
            if amount.unit != "seconds" or path[0] == "loop":
                message = f"a simulation has no data to convert {amount.unit} into {unit}. Write it in {unit}."
                raise self._spec.error(message, *path)

    def _seconds_per_unit(self, attempt: Attempt) -> float:
        """Returns what one unit of the trial's length takes to train."""
        if self._seconds is None:
            return 1
        if attempt.loop.length.unit == "seconds":
            raise self._spec.error("with `seconds`, this cannot be a time. Write it in epochs.", "loop", "length")
        seconds = self._seconds(copied(attempt.config))
        if not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
            message = f"seconds(config) must return a number above 0, got {seconds!r} for trial {attempt.number}."
            raise InputError(message)
        return float(seconds) / attempt.loop.evaluate_every.value


def _as_simulated(decision: Decision, score: float) -> Outcome:
    """Returns the outcome with a reason that names no metric, since `score` stands in for it."""
    if decision.state is TrialState.DIVERGED:
        return Outcome(decision.state, f"the score was {score}")
    if decision.state is TrialState.PLATEAUED:
        return Outcome(decision.state)
    return decision.outcome()


def play(spec: SearchFile, executor: SimulatedExecutor) -> RunState:
    """Runs the whole search on the executor, with a record that is kept in memory."""
    state = RunState()

    def write(event: Event) -> None:
        state.apply(replace(event, time=executor.now))
        state.released.clear()

    write(driver_event(spec))
    planner = Planner(spec, state, write, lambda: executor.now)
    executor.execute(DriverLoop(planner))
    write(planner.ending())
    return state


def simulate(
    file: str | os.PathLike[str], score: Score, workers: int = 4, seconds: Seconds | None = None
) -> dict[str, Any]:
    """Plays a search with a function in the place of training, to try settings out in seconds.

    Args:
        file: The search file. Its task is not imported.
        score: `score(number, config, evaluation)` gives a trial's score at an evaluation, counted from 1, or a dict
            of metrics. Each retraining of `search.confirm` has a number of its own.
        workers: How many trials run at once.
        seconds: `seconds(config)` is what one evaluation's training takes. By default, a unit of the length takes 1 s.

    Returns:
        The `best` trial, and the `state`, `reason`, `trials`, `front` and `retrainings` of `tuner status --json`.

    Example:
        >>> result = tuner.simulate("search.yaml", lambda number, config, epoch: config["lr"] * epoch)
        >>> result["best"]["params"]
        {'lr': 0.097}
    """
    if not isinstance(workers, int) or workers < 1:
        raise InputError(f"workers must be a whole number of at least 1, got {workers!r}.")
    spec = load_search(file, open_task=False)
    if spec.settings.optuna:
        raise spec.error(
            "a simulation needs a `space`, and never runs the objective. Write `task` and `space`.", "optuna"
        )
    return simulation_json(play(spec, SimulatedExecutor(spec, score, workers, seconds)))
