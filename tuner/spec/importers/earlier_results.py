"""Reads what `search.learn_from` names: earlier runs, and tables of results."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.errors import Fault, InputError, TunerError
from tuner.spec.files.document import Document
from tuner.spec.files.reader import missing_file_fix, resolve_path
from tuner.spec.files.references import MISSING
from tuner.spec.importers.results_table import read_results
from tuner.spec.settings.blocks import Objective, Settings
from tuner.spec.space.configs import Candidate, Configs
from tuner.storage.uris import is_uri

if TYPE_CHECKING:
    from tuner.record.state import RunState
    from tuner.record.trials import TrialRecord

MAX_RESULTS = 5000  # of one source; of more, the best and an even sample of the rest are used


@dataclass(frozen=True)
class EarlierResult:
    """A config's values by the keys of this search's space, and its score, signed so that higher is better."""

    params: dict[str, Any]
    value: float  # minus infinity for a crash


@dataclass(frozen=True)
class EarlierSearch:
    """The results of one run or table. Only their order counts, so their scale may be any."""

    results: list[EarlierResult]


def _value_of(state: RunState, trial: TrialRecord, objective: Objective) -> float | None:
    """Ranks by this search's metric if the earlier run has it, and otherwise by that run's own objective."""
    if trial.state.has_crashed:
        return -math.inf
    if trial.score is None:
        return None
    if objective.metric != state.objective.metric and (value := trial.metrics.get(objective.metric)) is not None:
        return objective.primary.signed(value)
    return state.objective.signed(trial.score)


def _from_run(location: str | Path, configs: Configs, objective: Objective) -> list[EarlierResult]:
    from tuner.record.run import Run  # here, since most search files name no run

    state = Run(location).state
    results = []
    for trial in state.trials.values():
        value = _value_of(state, trial, objective)
        candidate = Candidate(trial.params, state.config(trial), trial.origin.loop)
        params = {key: trial.params.get(key, candidate.value_at(target)) for key, target in configs.targets.items()}
        if value is not None:
            given = {key: param for key, param in params.items() if param is not MISSING}
            results.append(EarlierResult(given, value))
    return results


def _from_table(file: Path, configs: Configs, objective: Objective) -> list[EarlierResult]:
    results = []
    for params, score in read_results(file, configs, objective.metric):
        value = objective.primary.signed(score) if math.isfinite(score) else -math.inf
        results.append(EarlierResult(params, value))
    return results


def _thinned(results: list[EarlierResult]) -> list[EarlierResult]:
    if len(results) <= MAX_RESULTS:
        return results
    ranked = sorted(results, key=lambda result: -result.value)
    best = MAX_RESULTS // 10
    return ranked[:best] + ranked[best :: math.ceil(len(ranked) / (MAX_RESULTS - best))]


def _read_source(written: str, folder: Path, configs: Configs, objective: Objective) -> list[EarlierResult]:
    if is_uri(written):
        return _from_run(written, configs, objective)
    location = resolve_path(folder, written)
    try:
        if location.is_dir():
            return _from_run(location, configs, objective)
        return _from_table(location, configs, objective)
    except OSError as error:
        raise InputError(f"cannot read {location}: {error.strerror}. {missing_file_fix(location)}") from None


def _unknown_options(results: list[EarlierResult], configs: Configs) -> dict[str, Any]:
    """Returns, for each key that has any, an example of a text that none of the key's choices holds."""
    unknown = {}
    for key in configs.targets:
        own = configs.space.distributions_of(key)
        texts = {value for result in results if isinstance(value := result.params.get(key), str)}
        is_tuned = any(distribution.size > 1 for distribution in own)
        for text in sorted(texts):
            if is_tuned and all(distribution.position_of(text) is None for distribution in own):
                unknown[key] = text
    return unknown


def read_earlier(document: Document, folder: Path, configs: Configs, settings: Settings) -> list[EarlierSearch]:
    """Returns the searches that `search.learn_from` names.

    Args:
        document: The search file. Errors and warnings are added to it.
        folder: The folder that its paths are relative to.
        configs: Has the keys of its space.
        settings: Its settings.
    """
    searches = []
    for index, written in enumerate(settings.search.learn_from):
        path = ("search", "learn_from", index)
        try:
            results = _read_source(written, folder, configs, settings.objective)
        except TunerError as error:
            if isinstance(error, InputError) and isinstance(error.faults[0], Fault):
                document.faults.append(error.faults[0])
            else:
                document.fault(path, str(error))
            continue
        known = {key for result in results for key in result.params}
        if not any(math.isfinite(result.value) for result in results):
            document.fault(path, "this holds no result with a score. Remove it.")
        elif not known:
            document.fault(path, f"this has none of the space's keys ({', '.join(configs.targets)}). Remove it.")
        else:
            searches.append(EarlierSearch(_thinned(results)))
            if lacking := [key for key in configs.targets if key not in known]:
                document.warn(path, f"this has no values for {', '.join(lacking)}, so it says nothing about them.")
            for key, value in _unknown_options(results, configs).items():
                document.warn(path, f"{value!r:.60} is not a choice of {key}, so results with it are left out.")
    return searches
