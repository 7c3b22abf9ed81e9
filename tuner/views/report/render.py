"""Renders a run's report, which is one HTML file that needs no network."""

from __future__ import annotations

import base64
import importlib.util
import io
import mimetypes
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from tuner.core.files import MediaFile
from tuner.core.states import SearchState, TrialState
from tuner.planning.faults import by_cause
from tuner.record import text as wording
from tuner.record.run import Run
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.spec.files.writer import as_yaml
from tuner.views.analysis.advice import advice
from tuner.views.analysis.summary import Analysis
from tuner.views.analysis.values import TrialValues
from tuner.views.model.outcome import are_level, model_commands, outcome_sentences
from tuner.views.report import REPORT
from tuner.views.report.charts import choosing, compute, parameters
from tuner.views.report.charts.common import Chart
from tuner.views.terminal import table

PAGE = Path(__file__).parent / "page"
RELOAD_SECONDS = 10
PIECE_LENGTH = 1 << 16
MAX_FIGURES = 12
MAX_FIGURE_BYTES = 3_000_000
MAX_TEXT_FIGURE = 5000
MAX_PARAMETER_CHARTS = 24
MAX_PARALLEL_AXES = 12


@dataclass(frozen=True)
class _Figure:
    name: str
    kind: str
    source: str  # a data URI, or the text itself


def _plotly_script() -> Iterator[str]:
    """Yields the script in pieces, without importing its package, which takes longer than the rest of the report."""
    package = importlib.util.find_spec("plotly")
    assert package and package.origin
    with (Path(package.origin).parent / "package_data" / "plotly.min.js").open(encoding="utf-8") as file:
        while piece := file.read(PIECE_LENGTH):
            yield piece


def _figure(run: Run, name: str, file: MediaFile) -> _Figure | None:
    size = run.store.size(file.path)
    if file.kind not in ("image", "audio", "text") or not size or size > MAX_FIGURE_BYTES:
        return None
    content = run.store.read(file.path)
    if file.kind == "text":
        return _Figure(name, file.kind, content.decode(errors="replace")[:MAX_TEXT_FIGURE])
    media_type, _ = mimetypes.guess_type(file.path)
    return _Figure(name, file.kind, f"data:{media_type};base64,{base64.b64encode(content).decode()}")


def _about_winner(run: Run, winner: TrialRecord) -> dict[str, Any]:
    state = run.state
    model = state.model_of(winner)
    repeat = model.repeats[state.best_repeat(model)]
    files: dict[str, MediaFile] = {}
    for event in filter(None, [*repeat.evaluations, repeat.scored, repeat.final]):
        files |= event.files
    figures = [figure for name, file in files.items() if (figure := _figure(run, name, file))]
    return {
        "confirmed": table.confirmed_means(state).get(winner.number),
        "config": as_yaml(state.config(winner)),
        "loop_settings": {key: value for key, value in winner.origin.loop.items() if value not in (None, False)},
        "final": repeat.final and repeat.final.metrics,
        "figures": figures[:MAX_FIGURES],
        "commands": model_commands(run, winner),
    }


def _savings_text(state: RunState) -> str:
    """Says how long training took, and what finishing the trials that were stopped early would have added."""
    trained = state.spent["seconds"]
    text = f"Training took {wording.duration_text(trained)}."
    stopped = [trial for trial in state.trials.values() if trial.state in (TrialState.PRUNED, TrialState.PLATEAUED)]
    if not stopped:
        return text
    measurable = [trial for trial in stopped if trial.progress]
    saved = sum(trial.spent("seconds") * (1 / trial.progress - 1) for trial in measurable)
    if not saved:
        return f"{text} {wording.counted(len(stopped), 'trial')} stopped early."
    return (
        f"{text} Stopping trials early saved about {wording.duration_text(saved)}, "
        f"or {saved / (saved + trained):.0%} of what training them all to the end would have taken."
    )


def _ranks(state: RunState) -> list[tuple[int | None, TrialRecord]]:
    """Returns the trials with the best first. Trials that tie share a rank, and one that cannot win has none."""
    finalists = table.confirmed_means(state)
    rows: list[tuple[int | None, TrialRecord]] = []
    for place, trial in enumerate(state.ranked(), 1):
        if trial.score is None or state.unmet(trial):
            rows.append((None, trial))
        elif rows and rows[-1][1].number not in finalists and are_level(rows[-1][1], trial):
            rows.append((rows[-1][0], trial))
        else:
            rows.append((place, trial))
    return rows


def _result_charts(state: RunState) -> dict[str, Chart]:
    charts = {}
    if winner := state.winner():
        charts["best"] = compute.best_over_compute(state)
        charts["curves"] = compute.learning_curves(state, winner)
    if confirmation := state.confirmation:
        charts["confirmed"] = choosing.confirmed_scores(state, confirmation)
    if any(trial.score is not None for trial in state.trials.values()):
        for index, metric in enumerate(table.further_metrics(state)):
            charts[f"tradeoff-{index}"] = choosing.score_against_metric(state, metric)
    if state.trials:
        charts["timeline"] = compute.timeline(state)
    return charts


def _parameter_charts(analysis: Analysis) -> tuple[dict[str, Chart], dict[str, list[str]]]:
    """Returns the charts of the most important parameters, and the labels that each kind of chart has no room for."""
    if len(analysis.final_scores) < 2:
        return {}, {}
    state = analysis.state
    shares = analysis.importance.shares
    ranked = sorted(analysis.parameters, key=lambda parameter: -shares.get(parameter.label, 0))
    charts = {}
    if shares:
        charts["importance"] = parameters.importance_bars(dict(list(shares.items())[:MAX_PARAMETER_CHARTS]))
    for index, parameter in enumerate(ranked[:MAX_PARAMETER_CHARTS]):
        charts[f"parameter-{index}"] = parameters.score_against(state, parameter)
    if len(ranked) > 1:
        axes = sorted(ranked[:MAX_PARALLEL_AXES], key=analysis.parameters.index)
        charts["parallel"] = parameters.parallel_coordinates(state, axes, analysis.final_scores)
    labels = [parameter.label for parameter in ranked]
    return charts, {"parameters": labels[MAX_PARAMETER_CHARTS:], "parallel": labels[MAX_PARALLEL_AXES:]}


def render_report(run: Run, *, may_reload: bool = True) -> bytes:
    """Returns the page, in UTF-8.

    Args:
        run: The run.
        may_reload: Whether the page of a running search reloads itself. Only the run's own copy is kept fresh.
    """
    state = run.state
    winner = state.winner()
    analysis = Analysis(state)
    charts, left_out = _parameter_charts(analysis)
    charts |= _result_charts(state)
    facts = {
        "run": run,
        "state": state,
        "winner": winner,
        "wording": wording,
        "reload_seconds": RELOAD_SECONDS if may_reload and run.phase is SearchState.RUNNING else None,
        "outcome": outcome_sentences(state),
        "advice": advice(analysis),
        "importance": analysis.importance,
        "left_out": left_out,
        "savings": _savings_text(state),
        "failures": by_cause(state.trials.values()),
        "ranks": _ranks(state),
        "values": TrialValues(state),
        "means": table.confirmed_means(state),
        "further_metrics": table.further_metrics(state),
        "marks": table.marks(state),
        "charts": charts,
        "plotly": _plotly_script() if charts else (),
    }
    if winner:
        facts |= _about_winner(run, winner)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = io.BytesIO()  # as one string, the page would take up to four bytes for each character
    templates.get_template("report.html").stream(facts).dump(page, "utf-8", errors="replace")
    return page.getvalue()


def write_report(run: Run) -> None:
    """Writes the report into the run's folder."""
    run.store.write(REPORT, render_report(run))
