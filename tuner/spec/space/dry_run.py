"""Builds sample configs to find the errors that show only then: in references, in the loop and in constraints."""

from __future__ import annotations

import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from tuner.errors import suggest
from tuner.record.values import KeyPath, dotted
from tuner.spec.files.document import MAX_WARNINGS, Document
from tuner.spec.files.references import LOOP_ROOT, MISSING, BadReference, paths_to_suggest, reference_warnings
from tuner.spec.settings.blocks import Loop
from tuner.spec.settings.validation import validated
from tuner.spec.space.configs import MAX_DRAWS, Candidate, Configs, Violation
from tuner.spec.space.constraints import Constraint
from tuner.spec.space.dimensions import ALLOCATE, Dimension, Point, Space
from tuner.spec.space.grid import grid_points
from tuner.spec.space.injection import BASE, LOOP
from tuner.spec.space.runs import RunEntry

MAX_SAMPLES = 100
MAX_VALUES_TRIED = 8  # a dimension with more is tried at its two ends only
MAX_SEARCH_SECONDS = 10  # spent looking for a config that satisfies the constraints
MAX_GRID_STEPS = 2_000_000
MIDDLE = 0.5


def _position_towards(aim: Dimension, position: float, dimension: Dimension) -> float:
    """Returns the position that `dimension` takes in a point that puts `aim` at `position`."""
    if dimension is aim:
        return position
    if dimension.id in aim.under:
        return (aim.under[dimension.id] + MIDDLE) / len(dimension.branches)
    return MIDDLE


def _extreme_points(space: Space) -> Iterator[Point]:
    """Yields the middle of the space, then each dimension at its two ends or at each of its few values."""
    yield space.draw(lambda _: MIDDLE)
    for dimension in space.dimensions.values():
        positions = [0.0, 1.0]
        if dimension.distribution.size <= MAX_VALUES_TRIED:
            positions = list(dimension.distribution.positions())
        for position in positions:
            yield space.draw(partial(_position_towards, dimension, position))


def _loop_faults(configs: Configs, candidate: Candidate, run: RunEntry | None) -> Iterator[tuple[KeyPath, str]]:
    """Yields each error in a candidate's loop settings, with the path of the entry that gave the setting its value."""
    _, faults = validated(Loop, candidate.written_loop)
    for inner, message in faults:
        key = dotted((LOOP, *inner))
        if key not in candidate.params:
            yield (LOOP, *inner), message
        elif run:
            yield (*run.path, ALLOCATE + key), message
        else:
            active = (configs.space.dimensions[name] for name in candidate.point or ())
            yield next(dimension.path for dimension in active if dimension.label == key), message


def _check_loops(
    document: Document, configs: Configs, samples: list[Candidate], runs: list[tuple[RunEntry, Candidate]]
) -> None:
    first_messages: dict[KeyPath, str] = {}
    for entry, candidate in [*((None, sample) for sample in samples), *runs]:
        for path, message in _loop_faults(configs, candidate, entry):
            first_messages.setdefault(path, message)
    for path, message in first_messages.items():
        document.fault(path, message)


def _check_references(document: Document, candidates: list[Candidate]) -> None:
    """Warns, once for each key, about the references that leave text where a value was probably meant."""
    warned: set[KeyPath] = set()
    for candidate in candidates:
        found = reference_warnings(candidate.written_config, candidate.config, skip=warned)
        for path, message in islice(found, MAX_WARNINGS + 1 - len(warned)):  # each is slow, and no more are shown
            warned.add(path)
            document.warn((BASE, *path), message)


def _check_names(
    document: Document, configs: Configs, constraints: dict[int, Constraint], candidates: list[Candidate]
) -> bool:
    """Reports each name in a constraint that no candidate has a value for, and returns whether all were found."""
    all_found = True
    for index, constraint in constraints.items():
        for name in constraint.names:
            if any(configs.value_of(candidate, name) is not MISSING for candidate in candidates):
                continue
            all_found = False
            paths = paths_to_suggest(configs.base)
            document.fault(
                ("constraints", index),
                f"{name!r} is neither a full path in the base nor a key of the space. "
                f"{suggest(name, [*configs.targets, *paths])} If it is text, put quotes around it.",
            )
    return all_found


def _points_to_try(configs: Configs, method: str | None) -> Iterator[Point]:
    rng = random.Random(0)
    if method != "grid" or configs.space.size == math.inf:
        return configs.random_points(rng)
    # The draws settle most files at once, and show which constraint rules out the most.
    return chain(islice(configs.random_points(rng), MAX_DRAWS), grid_points(configs, MAX_GRID_STEPS))


def _check_satisfiable(
    document: Document, configs: Configs, constraints: dict[int, Constraint], method: str | None
) -> None:
    """Reports the constraint that rules out the most, if no point can be found that satisfies all of them."""
    violations: Counter[Violation] = Counter()
    deadline = time.monotonic() + MAX_SEARCH_SECONDS
    for point in _points_to_try(configs, method):
        violation = configs.violation(configs.at(point))
        if violation is None:
            return
        violations[violation] += 1
        if time.monotonic() > deadline:
            break

    commonest, _ = violations.most_common(1)[0]
    index = next(index for index, constraint in constraints.items() if constraint is commonest.constraint)
    cause = "rules out the most"
    if commonest.error:
        cause = f"cannot be worked out: {commonest.error}"
    document.fault(
        ("constraints", index),
        f"none of {violations.total():,} configs tried satisfies the constraints; "
        f"`{commonest.constraint.text}` {cause}. Loosen it, or widen the space.",
    )


def _path_in_file(error: BadReference) -> KeyPath:
    if error.path[:1] == LOOP_ROOT:
        return (LOOP, *error.path[1:])
    return (BASE, *error.path)


def dry_run(
    document: Document,
    configs: Configs,
    constraints: dict[int, Constraint],
    entries: list[RunEntry],
    method: str | None,
) -> list[Candidate]:
    """Builds the configs of `runs` and a spread of others, and checks them.

    Args:
        document: The search file. Errors and warnings are added to it.
        configs: Builds the configs.
        constraints: The constraints to check, by their index in the file.
        entries: The entries of `runs`.
        method: The value of `search.method`, or None if the settings are invalid.

    Returns:
        A candidate for each entry of `runs`, with its point if the space holds its values.
    """
    is_sampled = method != "queue"
    samples = []
    try:
        configs.assign([])  # the base is recorded with the run, so it has to resolve by itself
        if is_sampled:
            samples = [configs.at(point) for point in islice(_extreme_points(configs.space), MAX_SAMPLES)]
        candidates = [configs.assign(entry.assignments, name=entry.name) for entry in entries]
    except BadReference as error:
        document.fault(_path_in_file(error), str(error))
        return []
    runs = list(zip(entries, candidates, strict=True))

    _check_references(document, samples + candidates)
    _check_loops(document, configs, samples, runs)
    if constraints and _check_names(document, configs, constraints, samples + candidates):
        if is_sampled:
            _check_satisfiable(document, configs, constraints, method)
        for entry, candidate in runs:
            if violation := configs.violation(candidate):
                message = f"this run breaks the constraint `{violation.constraint.text}`. Change one of the two."
                document.fault(entry.path, message)
    return [replace(candidate, point=configs.space.locate(candidate.value_at)) for candidate in candidates]
