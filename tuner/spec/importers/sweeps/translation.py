"""Translates a W&B sweep file into a search file, whose errors still point at the sweep file's lines."""

from __future__ import annotations

import re
from typing import Any

from tuner.errors import InputError, suggest
from tuner.record.values import KeyPath, dotted, replaced
from tuner.spec.command_line.overrides import Override, apply_override
from tuner.spec.commands.macros import ARGUMENT_FORMS, ENVVAR, MACRO, TEXT_MACROS
from tuner.spec.files.document import Document
from tuner.spec.files.scalars import is_number, without_quotes
from tuner.spec.importers.sweeps.parameters import KEYS, kind_of, translate_parameter
from tuner.spec.settings.blocks import LIMITS, MIN_FACTOR
from tuner.spec.space.dimensions import ALLOCATE
from tuner.spec.space.injection import LOOP

_VARIABLES = {"project": "WANDB_PROJECT", "entity": "WANDB_ENTITY"}  # in which the agent passes these keys on
SWEEP_KEYS = ("program", "command", "method", "metric", "parameters", "run_cap", "early_terminate", "name", *_VARIABLES)
DEFAULT_TRIALS = 100
_METHODS = {"bayes": "auto", "random": "random", "grid": "grid"}
_MODES = {"minimize": "min", "maximize": "max"}
_DEFAULT_COMMAND = ["${interpreter}", "${program}", "${args}"]
_WITHOUT_EFFECT = ("description", "apiVersion", "kind")
_NOT_HONOURED = {
    "controller": "tuner is the controller",
    "job": "W&B Launch is not used",
    "scheduler": "W&B Launch is not used",
    "docker_image_uri": "trials run in the workers' own environment",
    "impute": "a failed trial counts as the worst",
    "impute_while_running": "the method has its own way with running trials",
    "strict": "each rung keeps the best trials so far",
}


def is_sweep(data: dict[str, Any]) -> bool:
    """Returns whether a file's data is a W&B sweep. No search file has these keys."""
    has_sweep_key = "parameters" in data or "program" in data
    return has_sweep_key and not any(key in data for key in ("task", "space", "objective"))


class _Translator:
    def __init__(self, sweep: Document) -> None:
        self._sweep = sweep
        self._data: dict[str, Any] = sweep.data
        self.search = Document({}, {(): sweep.place(())}, sweep.faults, sweep.warnings, sweep.unquoted)

    def translate(self, *, has_limit: bool, has_objective: bool) -> None:
        self._warn_of_other_keys((), self._data, (*SWEEP_KEYS, *_WITHOUT_EFFECT))
        if self._data.get("name") is not None:
            self._set(("name",), re.sub(r"[/\\\x00-\x1f]", "-", str(self._data["name"])), ("name",))
        for key, variable in _VARIABLES.items():
            if self._data.get(key):
                self._set(("environment", "variables", variable), str(self._data[key]), (key,))
        self._command()
        self._parameters(self._data.get("parameters"), (), ("parameters",))
        self._method()
        self._metric(has_objective)
        self._run_cap(has_limit)
        self._early_terminate()
        self._set(("plateau",), False, ())  # W&B has no such rule

    def _set(self, path: KeyPath, value: Any, source: KeyPath) -> None:
        """Sets a key of the search file, which comes from the key `source` of the sweep."""
        self.search.data = replaced(self.search.data, path, value)
        self.search.places[path] = self._sweep.place(source)

    def _warn_of_other_keys(self, path: KeyPath, block: dict[str, Any], known: tuple[str, ...]) -> None:
        for key in block:
            if key in _NOT_HONOURED:
                self._sweep.warn((*path, key), f"this key is not honoured, since {_NOT_HONOURED[key]}.")
            elif key not in known:
                self._sweep.warn((*path, key), f"this key is not honoured. {suggest(str(key), known)}")

    def _block(self, key: str, known: tuple[str, ...]) -> dict[str, Any]:
        block = self._data.get(key) or {}
        if not isinstance(block, dict):
            self._sweep.fault((key,), f"expected a mapping of {', '.join(known)}; got {block!r:.80}.")
            return {}
        self._warn_of_other_keys((key,), block, known)
        return block

    def _one_of(self, path: KeyPath, written: Any, ours: dict[str, str]) -> str | None:
        if str(written) not in ours:
            self._sweep.fault(path, f"expected {' or '.join(ours)}, got {written!r:.80}.")
        return ours.get(str(written))

    def _command(self) -> None:
        source = ("command",)
        words = self._data.get("command")
        if not words:
            source = ("program",)
            words = _DEFAULT_COMMAND
        if not isinstance(words, list):
            self._sweep.fault(source, "in a sweep file, this is a list. Put each argument on a line, after a dash.")
            return
        if "${program}" in words and not isinstance(self._data.get("program"), str):
            self._sweep.fault(("program",), "the script to run is required. Add it, like `program: train.py`.")
            return
        self._set(("command",), [self._word(word) for word in words], source)

    def _word(self, word: Any) -> Any:
        """Fills in the program, and escapes each `${...}` inside a word, which W&B passes on as text."""
        if word == "${program}":
            return self._data["program"]
        if not isinstance(word, str) or MACRO.fullmatch(word):
            return word

        def escaped(match: re.Match[str]) -> str:
            if match["name"].startswith(ENVVAR) or match["name"] in (*TEXT_MACROS, *ARGUMENT_FORMS):
                return match[0]
            return f"${match[0]}"

        return MACRO.sub(escaped, word)

    def _parameters(self, parameters: Any, path: KeyPath, source: KeyPath) -> None:
        """Translates the parameters at `source` in the sweep, whose values go under `path` in the config."""
        if not isinstance(parameters, dict) or not parameters:
            self._sweep.fault(source, "expected a mapping of parameters, like `lr: {min: 0.001, max: 0.1}`.")
            return
        for name, parameter in parameters.items():
            inner_path = (*path, name)
            inner_source = (*source, name)
            if not isinstance(parameter, dict):
                self._sweep.fault(inner_source, "expected a mapping. Write {value: X}, or {values: [X, Y]}.")
            elif "parameters" in parameter:
                self._warn_of_other_keys(inner_source, parameter, ("parameters",))
                if not path:  # an entry for the whole group makes the command get it as one value
                    self._allocate(inner_path, {"value": {}}, inner_source)
                self._parameters(parameter["parameters"], inner_path, (*inner_source, "parameters"))
            elif distribution := self._distribution(parameter, inner_source):
                self._allocate(inner_path, distribution, inner_source)

    def _allocate(self, path: KeyPath, distribution: dict[str, Any], source: KeyPath) -> None:
        key = dotted(path)
        if key.partition(".")[0] == LOOP:  # the script's own parameter, and not a setting of our loop
            key = f"/{key}"
        self._set(("space", ALLOCATE + key), distribution, source)

    def _distribution(self, parameter: dict[str, Any], source: KeyPath) -> dict[str, Any] | None:
        try:
            kind = kind_of(parameter)
            distribution = translate_parameter(kind, parameter, is_grid=self._data.get("method") == "grid")
        except ValueError as error:
            self._sweep.fault(source, str(error))
            return None
        self._warn_of_other_keys(source, parameter, ("distribution", *KEYS[kind]))
        if kind == "log_uniform" and 0 < without_quotes(parameter["min"]) < 0.1:
            low, high = distribution["loguniform"]
            message = f"log_uniform takes natural logs, so this gives {low:.4g} to {high:.4g}."
            self._sweep.warn(source, f"{message} If min and max are values, write log_uniform_values.")
        return distribution

    def _method(self) -> None:
        method = self._one_of(("method",), self._data.get("method"), _METHODS)
        self._set(("search", "method"), method, ("method",))

    def _metric(self, has_objective: bool) -> None:
        metric = self._block("metric", ("name", "goal", "target"))
        if metric.get("name") is not None:
            self._set(("objective", "metric"), str(metric["name"]), ("metric", "name"))
        elif not has_objective:
            fix = "Add `metric: {name: val_loss, goal: minimize}`, or pass metric.name=val_loss on the command line."
            self._sweep.fault(("metric",), f"trials are ranked by a metric, so its name is required. {fix}")
        mode = self._one_of(("metric", "goal"), metric.get("goal", "minimize"), _MODES)
        self._set(("objective", "mode"), mode, ("metric", "goal"))
        self._set(("objective", "on_nan"), "skip", ("metric",))  # W&B passes over a value that is not finite
        if metric.get("target") is not None:
            self._set(("search", "target"), metric["target"], ("metric", "target"))

    def _run_cap(self, has_limit: bool) -> None:
        search = self.search.data["search"]
        if self._data.get("run_cap") is not None:
            self._set(("search", "trials"), self._data["run_cap"], ("run_cap",))
        elif search["method"] != "grid" and "target" not in search and not has_limit:
            self._set(("search", "trials"), DEFAULT_TRIALS, ())
            fix = "Set it, or pass search.trials=N or search.timeout=2h."
            self._sweep.warn(("run_cap",), f"there is none, so the search ends after {DEFAULT_TRIALS} trials. {fix}")

    def _early_terminate(self) -> None:
        """Translates Hyperband's brackets into rungs. Both count the logged values of the metric."""
        source = ("early_terminate",)
        block = self._block("early_terminate", ("type", "min_iter", "max_iter", "s", "eta"))
        self._set(("search", "halving"), False, source)
        if not block:
            return
        if block.get("type") != "hyperband":
            self._sweep.warn((*source, "type"), "only hyperband is honoured, so no trial is stopped early.")
            return
        numbers = {key: without_quotes(block[key]) for key in ("min_iter", "max_iter", "s", "eta") if key in block}
        if wrong := [key for key, value in numbers.items() if not is_number(value) or value <= 0]:
            self._sweep.fault((*source, wrong[0]), f"expected a number above 0, got {block[wrong[0]]!r:.80}.")
            return
        factor = numbers.get("eta", 3)
        if factor < MIN_FACTOR:
            self._sweep.warn((*source, "eta"), f"this is raised to {MIN_FACTOR}, the smallest factor between rungs.")
            factor = MIN_FACTOR

        if "max_iter" in numbers and "s" in numbers:
            first, last = _outer_brackets(numbers["max_iter"], factor, numbers["s"])
            halving = {"first": f"{first:.12g} epochs", "last": f"{last} epochs", "factor": factor}
            unused, reason = {"min_iter"}, "max_iter and s set the rungs"
        elif "min_iter" in numbers:
            halving = {"first": f"{numbers['min_iter']:g} epochs", "factor": factor}
            unused, reason = {"max_iter", "s"}, "min_iter sets the rungs"
        else:
            self._sweep.fault(source, "hyperband needs `min_iter`, or both `max_iter` and `s`. Add them.")
            return
        for key in sorted(numbers.keys() & unused):
            self._sweep.warn((*source, key), f"this key is not honoured, since {reason}.")
        self._set(("search", "halving"), halving, source)


def _outer_brackets(max_iter: float, eta: float, count: float) -> tuple[float, int]:
    """Returns the first and the last of `count` brackets, each of which comes `eta` times sooner than the next.

    The first is not rounded, or the rungs that are its multiples would come sooner than the brackets.
    """
    last = max(int(max_iter / eta), 1)
    first = float(last)
    while count >= 2 and first / eta >= 1:
        first /= eta
        count -= 1
    return first, last


def as_search_file(sweep: Document, overrides: list[Override]) -> tuple[Document, list[Override]]:
    """Returns the search file that a sweep file stands for, which takes over the sweep's warnings.

    Args:
        sweep: The parsed sweep file.
        overrides: Values from the command line. Those for a sweep's own keys, such as `run_cap`, are applied here.

    Returns:
        The search file, and the overrides that are left to apply to it.

    Raises:
        InputError: With every error in the sweep file.
    """
    later = []
    for key, value in overrides:
        if key != "name" and key.partition(".")[0] in SWEEP_KEYS:
            apply_override(sweep, key, value)
        else:
            later.append((key, value))
    keys = {key for key, _ in later}
    translator = _Translator(sweep)
    translator.translate(
        has_limit=bool(keys & {"search", *(f"search.{limit}" for limit in LIMITS)}),
        has_objective=bool(keys & {"objective", "objective.metric"}),
    )
    if sweep.faults:
        raise InputError(*sweep.faults)
    return translator.search, later
