"""`optuna: train.py:objective`: the defaults that make a search behave as a study, and the keys that cannot apply."""

from __future__ import annotations

from typing import Any

from tuner.spec.files.document import Document
from tuner.spec.settings.blocks import EXHAUSTIVE

METRIC = "value"
# What stands for each method where nobody knows the space in advance. A queue draws what an entry leaves out.
_SAMPLERS = {"auto": "TPESampler", "random": "RandomSampler", "grid": "BruteForceSampler", "queue": "RandomSampler"}
_OTHER_KEYS = {
    "task": "`optuna` takes its place. Keep one of the two.",
    "command": "`optuna` takes its place. Keep one of the two.",
    "space": "an Optuna objective defines its space as it runs. Remove this.",
    "base": "an Optuna objective gets no config. Remove this, and list any values to try first under `runs`.",
    "constraints": "these need a `space`. In an Optuna objective, raise TrialPruned or call trial.set_constraint.",
}


def _with_objective_defaults(objective: dict[str, Any]) -> dict[str, Any]:
    """Fills in the names of the returned values. A list of modes stands for several objectives."""
    defaults = {"metric": METRIC, "use": "last", "on_nan": "skip"}
    modes = objective.get("mode")
    if not isinstance(modes, list) or not modes or "also" in objective:
        return defaults | objective
    also = [{"metric": f"{METRIC}_{index}", "mode": mode} for index, mode in enumerate(modes)][1:]
    return defaults | {"metric": f"{METRIC}_0" if also else METRIC, "also": also} | objective | {"mode": modes[0]}


def add_objective_defaults(document: Document, blocks: dict[str, Any]) -> None:
    """Gives the blocks of settings Optuna's defaults, and reports the keys that need a space that is known."""
    for key, problem in _OTHER_KEYS.items():
        if document.data.get(key):
            document.fault((key,), problem)
    if isinstance(blocks.get("objective"), dict):
        blocks["objective"] = _with_objective_defaults(blocks["objective"])
    blocks.setdefault("plateau", False)
    search = blocks["search"] = dict(blocks["search"])
    method = search.get("method", "auto")
    if method == "pbt" or search.get("learn_from"):
        key = "method" if method == "pbt" else "learn_from"
        document.fault(("search", key), "this is not supported with an Optuna objective, since it needs a `space`.")
    if str(method) in _SAMPLERS and not search.get("sampler"):
        search["sampler"] = f"optuna.samplers.{_SAMPLERS[method]}"
    if not search.setdefault("halving", False) and method not in EXHAUSTIVE:
        search.setdefault("pruner", "optuna.pruners.MedianPruner")
