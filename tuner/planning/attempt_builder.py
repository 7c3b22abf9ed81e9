"""Works out from the record what a worker has to be told of a trial."""

from __future__ import annotations

from tuner.core.files import trial_folder
from tuner.core.progress import START
from tuner.core.states import AttemptKind, Cause
from tuner.methods.plateau import has_default_plateau
from tuner.methods.schedulers.base import Scheduler
from tuner.methods.schedulers.rungs import first_share_for
from tuner.planning.attempts import Attempt, RecordedScore, Variant
from tuner.planning.safety_net import SafetyNet
from tuner.planning.work import Work
from tuner.record.state import RunState
from tuner.record.trials import KeptFile, TrialRecord
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.blocks import SCORING_KEYS, Loop


def loop_of(spec: SearchFile, trial: TrialRecord) -> Loop:
    """Returns the trial's loop settings. Those that no score depends on follow the file, unless they are tuned."""
    written = spec.document.data.get("loop") or {}
    loop = dict(written)
    for key, recorded in trial.origin.loop.items():
        is_tuned = f"loop.{key}" in trial.params or "${" in str(written.get(key))
        if key in SCORING_KEYS or is_tuned:
            loop[key] = recorded
    if not spec.capabilities.leaves_model:
        loop["final"] = "none"
    return Loop.model_validate(loop)


class AttemptBuilder:
    """Builds the attempts of one driver.

    Args:
        spec: The search file, as it is now.
        state: The run.
        safety_net: Knows which checkpoints can be trusted.
        scheduler: Says at which results a worker has to wait for a decision.
    """

    def __init__(self, spec: SearchFile, state: RunState, safety_net: SafetyNet, scheduler: Scheduler) -> None:
        self._asks_at_every_result = not scheduler.acts_only_at_rungs
        self._spec = spec
        self._state = state
        self._safety_net = safety_net
        self._count = 0
        self._waited: dict[tuple[int, float], float] = {}  # by the trial and the time of its attempt

    def note_wait(self, trial: TrialRecord, seconds: float) -> None:
        """Notes that the trial's latest attempt had to wait for its worker, which its time limit does not count."""
        self._waited[trial.number, trial.attempts[-1].time] = seconds

    def checkpoint_for(self, work: Work) -> KeptFile | None:
        """Returns the checkpoint from which the work resumes, or None if it starts from nothing."""
        checkpoint = work.trial.latest_checkpoint(work.repeat)
        if checkpoint and self._safety_net.trusts(checkpoint):
            return checkpoint
        return None

    def build(self, work: Work, delay: float, *, runs_to_its_end: bool) -> Attempt:
        """Returns an attempt at this work."""
        trial = work.trial
        kind = work.kind
        index = work.repeat
        self._count += 1
        repeat = trial.repeats[index]
        checkpoint = self.checkpoint_for(work)
        is_forked = checkpoint is not None and not checkpoint.path.startswith(f"{trial_folder(trial.number)}/")
        forked_from = None
        if is_forked or kind is AttemptKind.PROBE:  # which forks the trial's own checkpoint
            parent = self._state.trial(repeat.ancestors[-1].trial) if is_forked else trial
            forked_from = Variant(parent.params, self._state.config(parent), loop_of(self._spec, parent))
        driver = None
        if kind is AttemptKind.CHECK and repeat.weights:
            driver = self._state.drivers[repeat.weights.driver]
        return Attempt(
            number=trial.number,
            config=self._state.config(trial, driver),
            params=trial.params,
            loop=loop_of(self._spec, trial),
            seed=repeat.seed,
            id=f"{self._state.drivers[-1].line}.{self._count}",
            kind=kind,
            repeat=index,
            restarts=trial.times_wiped(index),
            recorded=tuple(map(RecordedScore.of, repeat.evaluations)),
            inherited=repeat.inherited,
            has_before=repeat.before is not None,
            score=repeat.scored.score if repeat.scored else None,
            scored_at=repeat.scored.at if repeat.scored else None,
            weights=repeat.weights.saved if repeat.weights else None,
            snapshots=tuple(snapshot.saved for snapshot in repeat.snapshots),
            checkpoint=checkpoint.saved if checkpoint else None,
            checkpoint_at=checkpoint.at if checkpoint else START,
            forked_from=forked_from,
            noisy_paths=frozenset(self._state.noisy_paths),
            variants=work.variants,
            source=repeat.source,
            series=self._state.series,
            seconds_left=self._seconds_left(trial, kind),
            length=self._state.length.usual,
            first_share=first_share_for(self._state, trial),
            expected_reports=self._state.length.reports,
            has_default_plateau=has_default_plateau(self._spec),
            runs_to_its_end=runs_to_its_end,
            asks_at_every_result=self._asks_at_every_result,
            delay=delay,
            follows_crash=trial.faults[Cause.LOST_WORKER] > 0,
            checks_restore=checkpoint is not None and not forked_from and self._safety_net.can_compare(checkpoint),
            driver=driver,
            check_seconds=self._safety_net.seconds_for_check(trial),
        )

    def _seconds_left(self, trial: TrialRecord, kind: AttemptKind) -> float | None:
        """Training shares one time limit since the trial's last restart. A final evaluation has it all to itself."""
        limit = self._spec.settings.search.trial_timeout
        if limit is None or kind in (AttemptKind.CHECK, AttemptKind.PROBE):
            return None
        if kind is AttemptKind.FINAL:
            return limit.value
        since = max((restart.event.time for restart in trial.restarts if not restart.event.is_rescored), default=0)
        attempts = [attempt for attempt in trial.attempts if attempt.time >= since]
        waited = sum(self._waited.get((trial.number, attempt.time), 0) for attempt in attempts)
        return limit.value + waited - sum(attempt.seconds for attempt in attempts)
