"""What it takes to load a recorded trial or to train it again. This module needs no torch."""

from __future__ import annotations

from dataclasses import replace

from tuner.planning.attempts import Attempt
from tuner.record.run import Run
from tuner.record.trials import TrialRecord
from tuner.runners.code.task_code import TaskCode, code_of_run
from tuner.spec.settings.blocks import Loop, Settings


def recorded_attempt(run: Run, trial: TrialRecord, repeat: int) -> Attempt:
    """Returns an attempt at one of a recorded trial's repeats, as it was trained."""
    own = trial.repeats[repeat]
    return Attempt(
        number=trial.number,
        config=run.state.config(trial, run.state.last_trainer(trial)),
        params=trial.params,
        loop=Loop.model_validate(trial.origin.loop),
        seed=own.seed,
        repeat=repeat,
        snapshots=tuple(snapshot.saved for snapshot in own.snapshots),
        noisy_paths=frozenset(run.state.noisy_paths),
        has_default_plateau=trial.origin.has_default_plateau,
    )


def earlier_stages(run: Run, trial: TrialRecord) -> tuple[Attempt, ...]:
    """Returns an attempt at each of a fork's ancestors, which pauses where the next took over."""
    return tuple(
        replace(recorded_attempt(run, run.state.trial(number), 0), snapshots=(), pauses_at=until)
        for number, until in trial.current.ancestors
    )


def code_and_settings(run: Run, trial: TrialRecord) -> tuple[TaskCode, Settings]:
    """Returns those of the driver that last trained the trial."""
    driver = run.state.last_trainer(trial)
    return code_of_run(run.store, driver), Settings.model_validate(driver.settings)
