"""The data of the pages that list and compare runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tuner.record.run import Run
from tuner.record.text import value_text
from tuner.record.values import as_json
from tuner.views.model.comparison import compare, other_files_text
from tuner.views.model.runs import RunRow, shown_state
from tuner.views.model.trials import TrialRow
from tuner.views.web.curves import best_over_compute, score_curves, unit_name, unit_of_length
from tuner.views.web.feed import Parts
from tuner.views.web.trial_parts import written_values


def row_part(row: RunRow) -> dict[str, Any]:
    """Returns a run's row, as the list of runs and the comparison show it."""
    return dict(as_json(asdict(row) | {"state": shown_state(row.state, row.reason)}))


def _winner(run: Run, winner: TrialRow | None) -> dict[str, Any]:
    return {
        "best": best_over_compute(run.state),
        "unit": unit_name(run),
        "confirmed": winner and winner.confirmed,
        "values": [(key, value_text(value)) for key, value in winner.values.items()] if winner else [],
        "curves": score_curves(run.trial(winner.number), unit_of_length(run.state)) if winner else [],
    }


def comparison_parts(runs: Sequence[Run]) -> Parts:
    """Returns a part for each run, and one for each kind of difference between them."""
    comparison = compare(runs)
    parts: Parts = {
        "warnings": comparison.warnings,
        "code": [asdict(file) for file in comparison.code],
        "other_files": other_files_text(comparison),
    }
    for kind in ("space", "base", "settings", "environment"):
        found = getattr(comparison, kind)
        parts[kind] = [(change.key, *written_values(change.values, change.is_present)) for change in found]
    for index, (run, row, winner) in enumerate(zip(runs, comparison.runs, comparison.winners, strict=True)):
        parts[f"run/{index}"] = row_part(row) | _winner(run, winner)
    return dict(as_json(parts))
