"""Warns about values in the base, the space and the runs that are valid, but probably not what the user meant."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from tuner.record.values import KeyPath, dotted, walk
from tuner.spec.files.document import Document
from tuner.spec.files.scalars import is_number, without_quotes
from tuner.spec.files.spelling import RANGES, is_foreign_distribution, is_range, text_fix
from tuner.spec.space.dimensions import ALLOCATE, Space
from tuner.spec.space.distributions import Choice
from tuner.spec.space.injection import InjectionTarget
from tuner.spec.space.runs import RunEntry

_HYDRA_CHOICE = re.compile(r"[^\W\d][\w.-]*(?:, ?[\w.-]+)+")  # like `adam,sgd`
_KEY_WITH_VALUE = re.compile(r"([\w.|/]+) ?[:=] ?(\S+)")  # like `lr:0.1` or `lr=0.1`, which YAML does not split


def _read_as_text(text: str, fix: str) -> str:
    return f"{text!r:.80} is read as text. {fix}. If it is text, put quotes around it."


def _lint_unquoted_text(document: Document) -> None:
    for block in ("base", "space", "runs"):
        for path, value in walk(document.data.get(block), (block,)):
            if isinstance(value, str) and value in document.unquoted and (fix := text_fix(value)):
                document.warn(path, _read_as_text(value, fix))
            elif value is None and path[-1] in document.unquoted and (match := _KEY_WITH_VALUE.fullmatch(path[-1])):
                document.warn(path, f"this is read as a key with no value. Write `{match[1]}: {match[2]}`.")


def _lint_wandb_config(document: Document) -> None:
    """Checks for a base that W&B wrote, in which each value is wrapped in `{value: ...}`."""
    base = document.data["base"] or {}
    wrapped = [key for key, value in base.items() if isinstance(value, dict) and "value" in value]
    has_mark = "wandb_version" in base or "_wandb" in base
    are_all_wrapped = len(base) > 1 and len(wrapped) == len(base)
    if wrapped and (has_mark or are_all_wrapped):
        key = wrapped[0]
        message = f"the task gets this as a mapping, since W&B's `value:` is not unwrapped. Write `{key}: VALUE`."
        document.warn(("base", key), message)


def _warnings_for(document: Document, target: InjectionTarget, values: Sequence[Any]) -> Iterator[str]:
    """Yields what is probably wrong with the values that one key may take."""
    for value in values:
        if isinstance(value, dict) and target.reaches_scalar and is_foreign_distribution(value):
            yield f"this sets a constant mapping. Write a range under `space`, as {RANGES}."
        if not isinstance(value, str) or "${" in value:
            continue
        if is_range(value):
            yield f"{value!r:.80} is read as constant text. Write a range under `space`, as {RANGES}."
        if target.reaches_number and is_number(without_quotes(value)):
            yield f"{value!r} is text, but the base has a number here. Remove the quotes."
        if value not in document.unquoted:
            continue
        if target.reaches_number and re.search(r"\d", value):
            yield _read_as_text(value, "Write a number, a list, or a range like {uniform: [low, high]}")
        if len(values) == 1 and _HYDRA_CHOICE.fullmatch(value):
            yield _read_as_text(value, f"Write a choice under `space`, as [{value}]")


def _injected_values(space: Space, runs: list[RunEntry]) -> Iterator[tuple[KeyPath, InjectionTarget, Sequence[Any]]]:
    """Yields each key of the space or of a run that lists its values: its path, its target and those values."""
    for dimension in space.dimensions.values():
        if dimension.target and isinstance(dimension.distribution, Choice):
            yield dimension.path, dimension.target, dimension.distribution.options
    for run in runs:
        for assignment in run.assignments:
            yield (*run.path, ALLOCATE + assignment.target.key), assignment.target, [assignment.value]


def lint(document: Document, space: Space, runs: list[RunEntry]) -> None:
    """Adds warnings to a search file whose base has been read. No key gets two warnings about its values."""
    _lint_unquoted_text(document)
    _lint_wandb_config(document)
    warned = {warning.key for warning in document.warnings}
    warned |= {key.rpartition(".")[0].removesuffix(".choice") for key in warned}
    for path, target, values in _injected_values(space, runs):
        if dotted(path) not in warned and (message := next(_warnings_for(document, target, values), None)):
            document.warn(path, message)
