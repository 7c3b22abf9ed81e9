"""Reads a search file's settings, and checks those that depend on each other or on the kind of task."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.core.capabilities import BUILT_IN_LOOP, Capabilities
from tuner.spec.files.document import Document
from tuner.spec.files.reader import resolve_path
from tuner.spec.settings.amounts import parse_amount
from tuner.spec.settings.blocks import EXHAUSTIVE, LIMITS, Loop, Resources, Settings
from tuner.spec.settings.optuna_defaults import add_objective_defaults
from tuner.spec.settings.validation import validated

OWN_LOOP_KEYS = ("length", "seed")  # the others steer the built-in loop
ENDS_BY_ITSELF = (*EXHAUSTIVE, "pbt")  # the methods that need no limit


def _add_method_defaults(blocks: dict[str, Any]) -> None:
    """Fills in the defaults that depend on `search.method`. A grid, a queue or a population trains to the end."""
    method = blocks["search"].get("method")
    stops_early = method not in ENDS_BY_ITSELF
    defaults: dict[str, Any] = {"halving": stops_early}
    if method == "queue":
        defaults["retries"] = 2
    if blocks["search"].get("pruner"):
        defaults["halving"] = False
    if method == "optuna":
        defaults["sampler"] = "optuna.samplers.TPESampler"
    blocks["search"] = defaults | blocks["search"]
    if blocks["search"].get("sampler") and method in (None, "auto"):
        blocks["search"]["method"] = "optuna"
    blocks.setdefault("plateau", stops_early)


def _check_optuna_classes(document: Document, search: dict[str, Any]) -> None:
    """Reports a sampler or a pruner beside the setting whose place it takes."""
    method = search.get("method")
    if search.get("sampler") and method not in (None, "auto", "optuna"):
        document.fault(("search", "sampler"), f"this takes the place of `method: {method}`. Keep one of the two.")
    if search.get("pruner") and (search.get("halving") not in (None, False) or method == "pbt"):
        rival = "method: pbt" if method == "pbt" else "halving"
        document.fault(("search", "pruner"), f"this takes the place of `{rival}`. Keep one of the two.")


def _check_search_can_run(document: Document, search: dict[str, Any]) -> None:
    method = search.get("method")
    if method not in ENDS_BY_ITSELF and all(search.get(limit) is None for limit in LIMITS):
        document.fault(("search",), f"a limit is required: {', '.join(LIMITS)}. Add `search: {{trials: 40}}`.")
    if method == "queue" and not document.data.get("runs"):
        document.fault(("search", "method"), "a queue runs the entries of `runs`, and there are none. Add some.")


def _check_population(document: Document, settings: Settings) -> None:
    """Reports the settings that need `method: pbt`, or that it cannot honour."""
    search = settings.search
    if search.method != "pbt":
        for key in sorted({"population", "exploit_every"} & search.model_fields_set):
            document.warn(("search", key), "this has no effect without `method: pbt`. Add that, or remove this.")
        return
    refused = {
        ("command",): (document.data.get("command"), "cannot give a command's checkpoint new values"),
        ("repeats",): (settings.repeats.count > 1, "forks one model, and not one for each repeat"),
        ("search", "halving"): (search.halving, "replaces the trials that trail, so none is left to halve"),
        ("search", "confirm"): (search.confirm, "finds a schedule, and this would retrain only its last values"),
        ("objective", "also"): (settings.objective.also, "ranks its population by one objective"),
    }
    for path, (is_set, why) in refused.items():
        if is_set:
            fix = "Tune a function or a Task" if path == ("command",) else "Remove this"
            document.fault(path, f"`method: pbt` {why}. {fix}, or choose another method.")
    if search.trials and search.trials <= search.population:
        message = f"each fork is a trial, so this leaves none for a population of {search.population}."
        document.fault(("search", "trials"), f"{message} Remove it, or raise it.")


def parse_settings(document: Document, folder: Path) -> Settings | None:
    """Returns the blocks that have fixed keys, or None if one is invalid. Errors are added to the document."""
    blocks = {key: value for key, value in document.data.items() if key in Settings.model_fields and value is not None}
    blocks.setdefault("search", {})
    if isinstance(blocks["search"], dict):
        _check_optuna_classes(document, blocks["search"])
        if "optuna" in blocks:
            blocks["optuna"] = str(getattr(blocks["optuna"], "__name__", blocks["optuna"]))
            add_objective_defaults(document, blocks)
        _add_method_defaults(blocks)
        _check_search_can_run(document, blocks["search"])

    settings, faults = validated(Settings, blocks)
    for path, message in faults:
        document.fault(path, message)
    if settings is None:
        return None

    _check_population(document, settings)
    if settings.objective.pattern and document.data.get("command") is None:
        document.fault(("objective", "pattern"), "only a command's output is read by a pattern. Remove this.")
    if settings.repeats.folds and settings.repeats.seeds:
        document.fault(("repeats",), "this has both folds and seeds. Keep one; each fold has a seed of its own.")
    for index, written in enumerate(settings.environment.packages):
        package = resolve_path(folder, written)
        if not package.exists():
            document.fault(("environment", "packages", index), f"{package} does not exist. Check the path.")
    return settings


def parse_loop(document: Document, capabilities: Capabilities | None) -> dict[str, Any] | None:
    """Returns `loop` as written, with a null length where none is given and none is needed.

    Its keys are checked by the dry run, since they may be tuned or hold references.
    """
    loop = document.data.get("loop") or {}
    if not isinstance(loop, dict):
        document.fault(("loop",), f"expected a mapping, like `loop: {{length: 20 epochs}}`; got {loop!r}.")
        return None
    if capabilities is None:  # the task has an error
        return loop
    if capabilities.knows_length:
        return {key: value for key, value in loop.items() if (key, value) != ("length", None)}
    for key in loop:
        if key in Loop.model_fields and key not in OWN_LOOP_KEYS:
            document.warn(("loop", key), "this has no effect, since only a Task uses the built-in loop. Remove it.")
    document.data["loop"] = {"length": None} | loop
    return dict(document.data["loop"])


def check_against_loop(
    document: Document, capabilities: Capabilities, settings: Settings, loop: dict[str, Any]
) -> None:
    """Reports the settings that the task's loop cannot honour, be it the built-in loop or its own."""
    every = settings.search.exploit_every
    with suppress(ValueError):  # no length, or one that the dry run checks
        length = parse_amount(loop.get("length"))
        if settings.search.method == "pbt" and every and every.unit == length.unit and every.value >= length.value:
            document.fault(
                ("search", "exploit_every"), f"training ends at {length}, so none would be forked. Lower it."
            )
    if capabilities is BUILT_IN_LOOP:
        _check_gpus(document, settings.resources)
    else:
        _check_own_loop(document, settings, loop)


def _check_own_loop(document: Document, settings: Settings, loop: dict[str, Any]) -> None:
    """Reports the settings that only the built-in loop could honour."""
    search = settings.search
    amounts = {
        ("loop", "length"): loop["length"],
        ("search", "budget"): search.budget,
        ("search", "exploit_every"): search.exploit_every,
        ("search", "halving", "first"): search.halving and search.halving.first,
        ("search", "halving", "last"): search.halving and search.halving.last,
        ("plateau", "after"): settings.plateau and settings.plateau.after,
    }
    for path, amount in amounts.items():
        with suppress(ValueError):  # no amount, or one that the dry run checks
            if parse_amount(amount).unit == "examples":
                document.fault(path, "only a Task counts examples. Write it in epochs, one for each report.")
    if settings.repeats.folds:
        document.fault(("repeats", "folds"), "only a Task is given folds. Use `seeds`, or cross-validate in your code.")
    if settings.resources.workers > 1:
        fix = "Remove this, or write a Task. A command can ask for several GPUs with `gpu`, and start torchrun."
        document.fault(("resources", "workers"), f"a function runs in one process, and a command on one node. {fix}")


def _check_gpus(document: Document, resources: Resources) -> None:
    """Reports ranks that would share a card, and warns of cards that would stay idle."""
    gpu = resources.gpu
    if gpu == "auto":
        return
    if (gpu == "shared" or 0 < gpu < 1) and resources.workers > 1:
        message = "a trial's ranks cannot share a GPU, since NCCL refuses that. Write `gpu: 1`, or `workers: 1`."
        document.fault(("resources", "gpu"), message)
    if gpu != "shared" and gpu > 1:
        document.warn(
            ("resources", "gpu"),
            f"each rank trains on one GPU, so the other {gpu - 1:g} stay idle unless the task uses them itself. "
            f"To train on all of them, write `gpu: 1` and `workers: {gpu * resources.workers:g}`.",
        )
