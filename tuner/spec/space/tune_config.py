"""Reads a config that Ray Tune has sampled, whose keys are those of a search file's `space`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tuner.errors import InputError
from tuner.record.values import dotted, walk
from tuner.spec.settings.blocks import Loop
from tuner.spec.settings.validation import validated
from tuner.spec.space.configs import Configs
from tuner.spec.space.dimensions import ALLOCATE, NESTED, Space
from tuner.spec.space.injection import Assignment, TargetIndex


def inject_sampled(
    base: dict[str, Any], loop: dict[str, Any], sampled: Mapping[str, Any]
) -> tuple[dict[str, Any], Loop]:
    """Returns the task's config and the loop settings, with the sampled values injected.

    Args:
        base: The base config, with its references unresolved.
        loop: The loop settings as written.
        sampled: One trial's config from Tune.

    Raises:
        InputError: If a key reaches nothing, or a value is not valid.

    Example:
        >>> inject_sampled({"lr": 0.1, "width": 8}, {"length": "5 epochs"}, {"allocate|lr": 0.3})[0]
        {'lr': 0.3, 'width': 8}
    """
    assignments = list(_assignments(sampled, TargetIndex(base), "param_space", depth=0))
    candidate = Configs(base, loop, Space([]), []).assign(assignments)
    settings, faults = validated(Loop, candidate.written_loop)
    if settings is None:
        raise InputError("\n".join(f"param_space: loop.{dotted(path)}: {message}" for path, message in faults))
    return candidate.config, settings


def _assignments(sampled: Any, index: TargetIndex, where: str, depth: int) -> Iterator[Assignment]:
    _check_is_sampled(sampled, where)
    if sampled is None:  # a branch that sets nothing
        return
    if not isinstance(sampled, Mapping):
        raise InputError(f"{where}: expected a dict of allocate|KEY and nested|LABEL entries, got {sampled!r:.60}.")
    for key, value in sampled.items():
        inner = f"{where}: {key}"
        label = str(key).partition("|")[2].strip()
        if str(key).startswith(NESTED) and label:
            yield from _assignments(value, index, inner, depth + 1)
        elif str(key).startswith(ALLOCATE) and label:
            yield _assignment(label, value, index, inner, depth)
        else:
            meant = f"{ALLOCATE}{label or key}"
            raise InputError(f"{inner}: a key here is allocate|KEY or nested|LABEL. Did you mean {meant!r}?")


def _assignment(key: str, value: Any, index: TargetIndex, where: str, depth: int) -> Assignment:
    for _, part in walk({key: value}):
        _check_is_sampled(part, where)
    try:
        target = index.find(key)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    if getattr(value, "ndim", None) == 0:  # Tune draws with NumPy
        value = value.item()
    return Assignment(target, value, depth)


def _check_is_sampled(value: Any, where: str) -> None:
    if type(value).__module__.startswith("ray.tune"):
        raise InputError(
            f"{where}: Tune passed this distribution on without sampling it, as OptunaSearch does with one inside a "
            "tune.choice. Move it out of the choice, or use Tune's default searcher or tune-run."
        )
