"""Warns about values in the base, the space and the runs that are valid, but probably not what the user meant."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from tuner.record.values import KeyPath, children, dotted, walk
from tuner.spec.files.document import Document
from tuner.spec.files.scalars import is_number, without_quotes
from tuner.spec.files.spelling import foreign_distribution_fix, sweep_fix, text_fix
from tuner.spec.space.dimensions import Space
from tuner.spec.space.distributions import Choice
from tuner.spec.space.injection import InjectionTarget
from tuner.spec.space.runs import RunEntry

_WORDS_WITH_COMMAS = re.compile(r"[^\W\d][\w.-]*(?:, ?[\w.-]+)+")
_KEY_WITH_VALUE = re.compile(r"([\w.|/]+) ?[:=] ?(\S+)")


def _read_as_text(text: str, fix: str) -> str:
    return f"{text!r:.80} is read as text. {fix}. If it is text, put quotes around it."


def _lint_container(document: Document, container: Any, path: KeyPath) -> None:
    """Checks the unquoted text directly inside one list or mapping."""
    for key, value in children(container):
        if value is None:
            _lint_lone_key(document, (*path, key))
        if not _is_unquoted(document, value):
            continue
        if fix := text_fix(value):
            document.warn((*path, key), _read_as_text(value, fix))


def _is_unquoted(document: Document, value: Any) -> bool:
    return isinstance(value, str) and value in document.unquoted


def _lint_lone_key(document: Document, path: KeyPath) -> None:
    """Checks for a key such as `lr:0.1` or `lr=0.1`, which YAML does not split."""
    key = path[-1]
    if not _is_unquoted(document, key):
        return
    if match := _KEY_WITH_VALUE.fullmatch(key):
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


def _lint_injected(document: Document, path: KeyPath, target: InjectionTarget, values: Iterable[Any]) -> None:
    """Checks the values that one key of the space or of a run may take. `path` is that key."""
    for value in values:
        if message := _warning_for(document, target, value):
            document.warn(path, message)
            return


def _warning_for(document: Document, target: InjectionTarget, value: Any) -> str | None:
    """Returns what is probably wrong with injecting this value, if anything is."""
    if isinstance(value, dict) and target.reaches_scalar:
        if spelling := foreign_distribution_fix(value):
            return f"this sets a constant mapping. Write a range under `space`, as {spelling}."
        return None
    if not isinstance(value, str) or "${" in value:
        return None
    if sweep := sweep_fix(value):
        return f"{value!r:.80} is read as constant text. Write a range under `space`, as {sweep}."
    if not target.reaches_number:
        return None
    if is_number(without_quotes(value)):
        return f"{value!r} is text, but the base has a number here. Remove the quotes."
    if _is_unquoted(document, value) and re.search(r"\d", value):
        return _read_as_text(value, "Write a number, a list, or a range like {uniform: [low, high]}")
    return None


def lint(document: Document, space: Space, runs: list[RunEntry]) -> None:
    """Adds warnings to a search file whose base has been read. No key gets two warnings about its values."""
    for block in ("base", "space", "runs"):
        written = {block: document.data.get(block)}
        for path, value in walk(written):
            _lint_container(document, value, path)
    _lint_wandb_config(document)

    warned = {warning.key for warning in document.warnings}
    warned |= {key.rpartition(".")[0].removesuffix(".choice") for key in warned}
    for dimension in space.dimensions.values():
        if dimension.target and isinstance(dimension.distribution, Choice) and dotted(dimension.path) not in warned:
            options = dimension.distribution.options
            _lint_injected(document, dimension.path, dimension.target, options)
            _lint_hydra_choice(document, dimension.path, options)
    for run in runs:
        for assignment in run.assignments:
            path = (*run.path, f"allocate|{assignment.target.key}")
            if dotted(path) not in warned:
                _lint_injected(document, path, assignment.target, [assignment.value])


def _lint_hydra_choice(document: Document, path: KeyPath, options: tuple[Any, ...]) -> None:
    """Checks for a constant such as `adam,sgd`, which is how Hydra spells a choice."""
    text, *others = options
    if others or not _is_unquoted(document, text):
        return
    if _WORDS_WITH_COMMAS.fullmatch(text):
        document.warn(path, _read_as_text(text, f"Write a choice as [{text}]"))
