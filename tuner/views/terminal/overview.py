"""What a search is about to do, in a few lines."""

from __future__ import annotations

from tuner.record.text import first_few, one_line
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.blocks import LIMITS
from tuner.spec.settings.types import CLASS


def headline(spec: SearchFile) -> str:
    """Returns the search's name, objective, method and limits as one line."""
    search = spec.settings.search
    objective = spec.settings.objective
    direction = {"max": "maximise", "min": "minimise"}[objective.mode]
    settings = [f"sampler {search.sampler[CLASS]}" if search.sampler else f"method {search.method}"]
    if search.pruner:
        settings.append(f"pruner {search.pruner[CLASS]}")
    if search.method == "pbt":
        settings.append(f"population {search.population}")
    for key in LIMITS:
        limit = getattr(search, key)
        if limit is not None:
            settings.append(f"{key} {limit}")
    return one_line(f"{spec.name}: {direction} {objective.metric} with {', '.join(settings)}", 400)


def target_lines(spec: SearchFile) -> list[str]:
    """Returns a line for each key of the space, with the places in the base that it sets."""
    if not spec.targets:
        return []
    width = max(len(one_line(target.key)) for target in spec.targets)
    return [
        f"  allocate|{one_line(target.key):<{width}} -> {one_line(first_few(target.names), 2000)}"
        for target in spec.targets
    ]
