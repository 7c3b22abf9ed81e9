"""`tuner check`: the injection targets of each key, and what configs a search would try."""

from __future__ import annotations

import random
from itertools import islice
from typing import Any

from tuner.core.seeds import derived_seed
from tuner.record.text import MAX_LISTED, MAX_PLAIN_NUMBER, counted, one_line, params_text
from tuner.record.values import as_json
from tuner.spec.commands.command import Command
from tuner.spec.search_file import SearchFile
from tuner.spec.space.configs import Candidate
from tuner.spec.space.distributions import Range
from tuner.spec.space.grid import preview_points
from tuner.views.model.commands import sample_command, shell_line
from tuner.views.terminal.overview import headline, target_lines


def _stepped_values(distribution: Range) -> str:
    """Returns the values of a range that has a step. Of many, only the first few and the last are listed."""
    positions = islice(distribution.positions(), MAX_LISTED)
    values = [f"{distribution.value_at(position):.12g}" for position in positions]
    if distribution.size <= MAX_LISTED:
        return ", ".join(values)
    return f"{', '.join(values[:3])}, ..., {distribution.high:.12g} ({counted(distribution.size, 'value')})"


def value_lines(spec: SearchFile) -> list[str]:
    """Returns a line for each range that has a step, since its values need not start or end at the written bounds."""
    return [
        f"  allocate|{one_line(dimension.label)}: {_stepped_values(dimension.distribution)}"
        for dimension in spec.configs.space.dimensions.values()
        if isinstance(dimension.distribution, Range) and dimension.distribution.step
    ]


def samples(spec: SearchFile, count: int) -> list[Candidate]:
    """Returns the grid's first points, the queue's first runs, or else random draws, with no config twice."""
    configs = spec.configs
    search = spec.settings.search
    if search.method == "queue":
        return spec.runs[:count]
    if spec.settings.optuna:
        return []
    found: dict[bytes, Candidate] = {}
    grid = preview_points(configs, count, random.Random(search.seed))
    for number in range(count):
        points = grid
        if search.method != "grid":
            points = configs.random_points(random.Random(derived_seed(search.seed, "point", number)))
        allowed = filter(None, map(configs.allowed_at, points))
        unseen = (candidate for candidate in allowed if candidate.identity not in found)
        candidate = next(unseen, None)
        if candidate is None:
            break
        found[candidate.identity] = candidate
    return list(found.values())


def check_json(spec: SearchFile, count: int) -> dict[str, Any]:
    """Returns what `tuner check --json` prints."""

    def described(candidate: Candidate, number: int) -> dict[str, Any]:
        fields = {"params": as_json(candidate.params), "config": as_json(candidate.config), "loop": candidate.loop}
        if command := sample_command(spec, candidate, number):
            fields["command"] = command
        return fields

    return {
        "name": spec.name,
        "landings": {target.key: target.names for target in spec.targets},
        "runs": [{"name": run.name, **described(run, number)} for number, run in enumerate(spec.runs)],
        "samples": [described(sample, number) for number, sample in enumerate(samples(spec, count), len(spec.runs))],
    }


def check_lines(spec: SearchFile, count: int) -> list[str]:
    """Returns what `tuner check` prints."""
    lines = [f"{spec.file} is valid.", headline(spec)]
    if spec.targets:
        lines += ["", "Injection targets:", *target_lines(spec)]
    if values := value_lines(spec):
        lines += ["", "Values of ranges with a step:", *values]
    if spec.runs:
        lines += ["", "Tried first:"]
        lines += [f"  {one_line(run.name or 'unnamed')}: {_values_text(run)}" for run in spec.runs]
    drawn = []
    if spec.settings.optuna:
        lines += ["", "The objective defines its space as it runs. `tuner train` runs it once, with random values."]
    elif spec.settings.search.method != "queue":
        drawn = samples(spec, count)
    return lines + _sample_lines(spec, drawn) + _command_lines(spec, [*spec.runs, *drawn])


def _values_text(candidate: Candidate) -> str:
    return params_text(candidate.params) or "the base"


def _sample_lines(spec: SearchFile, drawn: list[Candidate]) -> list[str]:
    if not drawn:
        return []
    heading = counted(len(drawn), "sample")
    size = spec.configs.space.size
    if size < MAX_PLAIN_NUMBER:
        heading += f" of at most {counted(size, 'config')}"
    return ["", f"{heading}:", *(f"  {_values_text(candidate)}" for candidate in drawn)]


def _command_lines(spec: SearchFile, candidates: list[Candidate]) -> list[str]:
    if not isinstance(spec.task, Command) or not candidates:
        return []
    lines = ["", f"Their commands, which run in copies of {one_line(str(spec.task.root), 400)}:"]
    for number, candidate in enumerate(candidates):
        command = sample_command(spec, candidate, number) or []
        lines.append(f"  {shell_line(command)}")
    return lines
