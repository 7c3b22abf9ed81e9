"""The event with which each driver starts its part of the ledger, and the check that it may resume a run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tuner.core.capabilities import OWN_LOOP
from tuner.core.states import Cause
from tuner.core.tradeoffs import Tradeoffs
from tuner.errors import Fault, InputError
from tuner.record.events import DriverStarted
from tuner.record.state import RunState
from tuner.record.values import KeyPath, copied, dotted, fingerprint
from tuner.secrets.placeholders import PLACEHOLDER, map_texts, names_in
from tuner.secrets.redaction import redact
from tuner.spec.command_line.overrides import COMMAND_LINE
from tuner.spec.commands.command import Command
from tuner.spec.files.references import MISSING
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.blocks import SCORING_KEYS, Loop
from tuner.spec.settings.validation import validated
from tuner.spec.space.dimensions import Dimension
from tuner.spec.space.distributions import Choice
from tuner.spec.space.injection import BASE

MAX_DIFFERENCES = 20


def _described(dimension: Dimension) -> dict[str, Any]:
    distribution = dimension.distribution
    described: dict[str, Any] = {"label": dimension.label, "under": dimension.under}
    if dimension.branches:
        return {**described, "branches": len(dimension.branches)}
    if isinstance(distribution, Choice):
        return {**described, "options": list(distribution.options)}
    for key in ("low", "high", "log", "step"):
        described[key] = getattr(distribution, key)
    prior = distribution.prior
    described["prior"] = [prior.mean, prior.stdev] if prior else None
    return described


def _scoring_settings(spec: SearchFile) -> dict[str, Any]:
    """Returns them with defaults filled in and amounts spelt one way, so that only a real change shows."""
    written = spec.document.data.get("loop") or {}
    settings = {}
    for key in SCORING_KEYS:
        alone = {"length": "1 step"}
        if key in written:
            alone[key] = written[key]
        loop, _ = validated(Loop, alone)
        if loop is None:  # it refers to the config, so it differs from trial to trial
            settings[key] = written[key]
        else:
            settings[key] = loop.model_dump(mode="json")[key]
    return settings


def _most_configs(spec: SearchFile) -> int | None:
    in_space = 0 if spec.settings.search.method == "queue" else spec.configs.space.size
    may_repeat = spec.settings.optuna or spec.settings.search.sampler
    return None if in_space == math.inf or may_repeat else int(in_space) + len(spec.runs)


def driver_event(spec: SearchFile) -> DriverStarted:
    """Returns what the ledger records of the search file."""
    settings = spec.settings.model_dump(mode="json")
    settings["environment"] = {"variables": list(spec.settings.environment.variables)}  # values may be secrets
    command = None
    if isinstance(spec.task, Command):
        command = list(spec.task.words)
    return DriverStarted(
        task=str(spec.task),
        command=command,
        has_own_loop=spec.capabilities is OWN_LOOP,
        base=copied(spec.configs.assign([]).config),
        written_base=copied(spec.configs.base),
        space={name: _described(dimension) for name, dimension in spec.configs.space.dimensions.items()},
        written_space=copied(spec.document.data.get("space") or {}),
        loop=_scoring_settings(spec),
        objective=spec.settings.objective.primary,
        settings=map_texts(settings, redact),
        overrides=spec.overrides,
        configs=_most_configs(spec),
    )


def _differences(old: Any, new: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key, MISSING), new.get(key, MISSING), (*path, key))
    elif old is MISSING or new is MISSING or fingerprint(old) != fingerprint(new):
        yield path, old, new


def _what_scores_depend_on(driver: DriverStarted) -> dict[str, Any]:
    key = "task"
    if driver.command:
        key = "command"
    objective = asdict(driver.objective)
    for selector in ("series", "pattern", "step"):
        objective[selector] = driver.settings.get("objective", {}).get(selector)
    return {
        key: PLACEHOLDER.sub("<secret>", driver.task),
        "objective": objective,
        "loop": driver.loop,
        "base": map_texts(driver.written_base, lambda text: PLACEHOLDER.sub("<secret>", text)),
        "repeats": driver.settings["repeats"],
    }


def _shown(value: Any) -> str:
    return "absent" if value is MISSING else f"{value!r:.120}"


def _is_tuned(spec: SearchFile, path: KeyPath) -> bool:
    """Returns whether the space sets this key of the base or a key under it, as it does for a new parameter."""
    tuned = (tuned_path for target in spec.configs.targets.values() for tuned_path in target.paths)
    return path[0] == BASE and any(tuned_path[: len(path)] == path for tuned_path in tuned)


def _correctable_keys(state: RunState) -> tuple[str, ...]:
    """Returns the keys that may change although scores depend on them, since no score stands yet or the run asked."""
    sound = [trial for trial in state.trials.values() if trial.cause is not Cause.BAD_SETUP]
    if not any(trial.scores and not trial.has_provisional_scores for trial in sound):
        return "task", "command", "objective"
    if len(sound) < len(state.trials):
        return "objective.series", "objective.pattern"
    return ()


def _check_secrets_are_given_again(spec: SearchFile, earlier: DriverStarted) -> None:
    """Raises InputError for a secret that came from the command line. The file may hold only a stand-in for it."""
    problem = "this secret was given on the command line, and a run stores no secrets."
    missing = [key for key, value in earlier.overrides.items() if names_in(value) and key not in spec.overrides]
    missing = [key for key in missing if not key.startswith("search.")]  # no trial needs those
    if missing:
        raise InputError(*(Fault(COMMAND_LINE, key, f"{problem} Give it again: {key}=...") for key in missing))


def check_comparable(spec: SearchFile, state: RunState, location: str) -> bool:
    """Returns whether the file corrects the task or the objective of a run that had to stop for that.

    Raises:
        InputError: If the file has changed so that new scores could not be compared with the run's.
    """
    earlier = state.drivers[-1]
    _check_secrets_are_given_again(spec, earlier)
    now = driver_event(spec)
    differences = [
        (path, old, new)
        for path, old, new in _differences(_what_scores_depend_on(earlier), _what_scores_depend_on(now), ())
        if not (old is MISSING and earlier.written_base and _is_tuned(spec, path))
    ]
    if not differences:
        return False
    changed = {dotted(path) for path, _, _ in differences}
    if all(key.startswith(_correctable_keys(state)) for key in changed):
        return True
    faults = [
        Fault(spec.document.place(path), dotted(path), f"was {_shown(old)}, is now {_shown(new)}.")
        for path, old, new in differences[:MAX_DIFFERENCES]
    ]
    raise InputError(
        *faults,
        f"With these changes, new scores could not be compared with those in {location}. "
        "Undo them to resume that run, or start a new one with --name NEW_NAME.",
    )


def changes_the_record(spec: SearchFile, state: RunState) -> bool:
    """Returns whether the file changes how the run's trials are ranked or read, even with nothing left to train."""
    now = driver_event(spec)
    has_new_base = fingerprint(now.base) != fingerprint(state.base)
    return has_new_base or Tradeoffs.of(now.settings["objective"]) != state.tradeoffs
