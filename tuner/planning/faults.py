"""What a search does about trials that crash, diverge or lose their worker."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tuner.core.decisions import Outcome
from tuner.core.seeds import derived_seed
from tuner.core.series import Series
from tuner.core.states import Cause, TrialState
from tuner.record.events import Restarted
from tuner.record.trials import TrialRecord

MAX_LOST_WORKERS = 3
MAX_LOST_NODES = 20  # a preemption is not the trial's fault, but a trial can also bring a node down
RETRY_DELAYS = (0.0, 2.0, 8.0)  # seconds before each retry after a transient error
FAIL_FAST_TRIALS = 5  # if this many first trials fail alike, the search stops

_NODE_IS_GONE = re.compile(r"node (has died|was terminated|was preempted)")
_NUMBER = re.compile(r"0x[0-9a-f]+|\d[\d.e+-]*")
_FATAL_LOSSES = {
    Cause.LOST_WORKER: f"its worker died {MAX_LOST_WORKERS + 1} times in a row; see the trial's log",
    Cause.OUT_OF_MEMORY: "out of memory: Ray's memory monitor ended its worker",
    Cause.TIME_LIMIT: "it hung past its time limit (search.trial_timeout); the trial's log shows where",
}


def signature(trial: TrialRecord) -> str:
    """Returns a text that is equal for trials that failed in one way, though with other numbers in the message."""
    first_line = (trial.reason or "").partition("\n")[0]
    return _NUMBER.sub("#", first_line)


def by_cause(trials: Iterable[TrialRecord]) -> list[list[TrialRecord]]:
    """Groups the crashed trials by their signature, with the largest group first."""
    groups = defaultdict(list)
    for trial in trials:
        if trial.state.has_crashed:
            groups[signature(trial)].append(trial)
    return sorted(groups.values(), key=len, reverse=True)


def all_fail_alike(first: list[TrialRecord]) -> bool:
    """Returns whether the first trials show a fault in the code. Running out of memory says more about a config."""
    if len(first) < FAIL_FAST_TRIALS:
        return False
    if any(trial.state is not TrialState.FAILED or trial.cause is Cause.OUT_OF_MEMORY for trial in first):
        return False
    return len({signature(trial) for trial in first}) == 1


def new_seed_if_due(trial: TrialRecord, retries: int) -> Restarted | None:
    """Returns the restart of a diverged trial that has retries left."""
    used = sum(restart.event.retry is not None for restart in trial.restarts)
    if trial.state is not TrialState.DIVERGED or used >= retries or trial.is_retraining:
        return None
    return Restarted(
        trial=trial.number,
        repeat=trial.repeat,
        reason=f"diverged: {trial.reason}",
        seed=derived_seed(trial.current.seed, "retry"),
        retry=used + 1,
    )


def restarts_for_lost_weights(trial: TrialRecord) -> list[Restarted]:
    """Returns a restart for each repeat whose score has lost its weights, since it could win and then not load."""
    reason = "`tuner clean` has freed its saved state" if trial.was_cleaned else "its weights were missing"
    return [
        Restarted(trial=trial.number, repeat=index, reason=reason, seed=repeat.seed)
        for index, repeat in enumerate(trial.repeats)
        if repeat.has_lost_weights
    ]


def restart_for_another_series(
    trial: TrialRecord, chosen: Series | None, *, has_search_failed: bool
) -> Restarted | None:
    """Returns the restart of a trial that began before the run's series was settled, if its scores cannot stand."""
    source = trial.current.source
    if source is None or trial.state.has_crashed:
        return None
    if chosen and not source.series.stands_for(chosen):
        reason = f"its scores came from `{source.series.name}`, and the run's come from `{chosen.name}`"
    elif has_search_failed and not chosen:
        reason = "the search stopped before it was known which series is the score"
    else:
        return None
    return Restarted(trial=trial.number, repeat=trial.repeat, reason=reason, seed=trial.current.seed)


def retried_if_transient(trial: TrialRecord, outcome: Outcome) -> Outcome:
    """Turns a transient failure into a pause, until the trial has met it too often without progress."""
    if outcome.cause is Cause.TRANSIENT and trial.faults[Cause.TRANSIENT] < len(RETRY_DELAYS):
        return replace(outcome, state=TrialState.PAUSED)
    return outcome


def retry_delay(trial: TrialRecord) -> float:
    """Returns the seconds to wait before the trial's next attempt."""
    if trial.state is TrialState.PAUSED and trial.cause is Cause.TRANSIENT:
        errors = min(trial.faults[Cause.TRANSIENT], len(RETRY_DELAYS))
        return RETRY_DELAYS[errors - 1]
    return 0.0


def after_lost_worker(trial: TrialRecord, cause: Cause, detail: str) -> Outcome:
    """Returns how an attempt ends whose worker has died. `detail` is Ray's account of that."""
    if cause is Cause.LOST_WORKER:
        if _NODE_IS_GONE.search(detail) and trial.faults[Cause.LOST_NODE] < MAX_LOST_NODES:
            return Outcome(TrialState.PAUSED, "its node was lost", Cause.LOST_NODE)
        if trial.faults[Cause.LOST_WORKER] < MAX_LOST_WORKERS:
            return Outcome(TrialState.PAUSED, "its worker was lost", cause)
    return Outcome(TrialState.FAILED, _FATAL_LOSSES[cause], cause, traceback=detail)
