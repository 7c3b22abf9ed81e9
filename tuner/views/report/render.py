"""Renders a run's report, which is one HTML file that needs no network."""

from __future__ import annotations

import base64
import importlib.util
import io
import mimetypes
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from tuner.core.files import MediaFile
from tuner.core.states import SearchState, TrialState
from tuner.record import text
from tuner.record.run import Run
from tuner.record.trials import TrialRecord
from tuner.spec.files.writer import as_yaml
from tuner.views.analysis.summary import Analysis
from tuner.views.model.commands import model_commands
from tuner.views.model.run import RunView
from tuner.views.model.trials import TrialRow, TrialTable, ranks
from tuner.views.report import REPORT
from tuner.views.report.charts import choosing, compute, parameters
from tuner.views.report.charts.common import Chart

PAGE = Path(__file__).parent / "page"
RELOAD_SECONDS = 10
MAX_FIGURE_BYTES = 3_000_000
MAX_TEXT_FIGURE = 5000
MAX_PARAMETER_CHARTS = 24


@dataclass(frozen=True)
class _Figure:
    name: str
    kind: str
    source: str  # a data URI, or the text itself


@cache
def _template() -> jinja2.Template:
    """Returns the page's template. Compiling takes far longer than rendering, and Jinja's optimizer adds to that."""
    loader = jinja2.FileSystemLoader(PAGE)
    jinja = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, optimized=False)
    return jinja.get_template("report.html")


def _plotly_script() -> Iterator[str]:
    """Yields the script in pieces, without importing its package, which takes longer than the rest of the report."""
    package = importlib.util.find_spec("plotly")
    assert package and package.origin
    with (Path(package.origin).parent / "package_data" / "plotly.min.js").open(encoding="utf-8") as file:
        while piece := file.read(io.DEFAULT_BUFFER_SIZE):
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


def _winners_figures(run: Run, winner: TrialRecord) -> list[_Figure]:
    model = run.state.model_of(winner)
    repeat = model.repeats[run.state.best_repeat(model)]
    files: dict[str, MediaFile] = {}
    for event in filter(None, [*repeat.evaluations, repeat.scored, repeat.final]):
        files |= event.files
    figures = [figure for name, file in files.items() if (figure := _figure(run, name, file))]
    return figures[: text.MAX_LISTED]


def _about_winner(view: RunView, winner: TrialRecord) -> dict[str, Any]:
    details = view.trials.details(winner)
    return {
        "details": details,
        "config": as_yaml(details.config),
        "loop_settings": {key: value for key, value in details.loop.items() if value not in (None, False)},
        "final": view.trials.details(view.run.state.model_of(winner)).final,
        "figures": _winners_figures(view.run, winner),
        "commands": model_commands(view.run, winner),
    }


def _savings_text(rows: list[TrialRow], seconds: float) -> str:
    """Says how long training took, and what finishing the trials that were stopped early would have added."""
    took = f"Training took {text.duration_text(seconds)}."
    stopped = [row for row in rows if row.state in (TrialState.PRUNED, TrialState.PLATEAUED)]
    if not stopped:
        return took
    saved = sum(row.seconds * (1 / row.progress - 1) for row in stopped if row.progress)
    if not saved:
        return f"{took} {text.counted(len(stopped), 'trial')} stopped early."
    return (
        f"{took} Stopping trials early saved about {text.duration_text(saved)}, "
        f"or {saved / (saved + seconds):.0%} of what training them all to the end would have taken."
    )


def _result_charts(table: TrialTable) -> dict[str, Chart]:
    state = table.state
    charts = {}
    if winner := state.winner():
        charts["best"] = compute.best_over_compute(state)
        charts["curves"] = compute.learning_curves(state, winner)
    if confirmation := state.confirmation:
        charts["confirmed"] = choosing.confirmed_scores(state, confirmation)
    if any(trial.score is not None for trial in state.trials.values()):
        for index, metric in enumerate(table.further_metrics):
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
        axes = sorted(ranked[: text.MAX_LISTED], key=analysis.parameters.index)
        charts["parallel"] = parameters.parallel_coordinates(state, axes, analysis.final_scores)
    labels = [parameter.label for parameter in ranked]
    return charts, {"parameters": labels[MAX_PARAMETER_CHARTS:], "parallel": labels[text.MAX_LISTED :]}


def render_report(run: Run, *, may_reload: bool = True) -> bytes:
    """Returns the page, in UTF-8.

    Args:
        run: The run.
        may_reload: Whether the page of a running search reloads itself. Only the run's own copy is kept fresh.
    """
    view = RunView(run)
    rows = view.trials.ranked()
    charts, left_out = _parameter_charts(view.analysis)
    charts |= _result_charts(view.trials)
    facts = {
        "text": text,
        "summary": view.summary,
        "table": view.trials,
        "rows": rows,
        "ranks": ranks(rows),
        "advice": view.advice,
        "importance": view.analysis.importance,
        "has_own_loop": run.has_own_loop,
        "reload_seconds": RELOAD_SECONDS if may_reload and run.phase is SearchState.RUNNING else None,
        "savings": _savings_text(rows, run.state.spent["seconds"]),
        "charts": charts,
        "left_out": left_out,
        "plotly": _plotly_script() if charts else (),
    }
    if winner := run.state.winner():
        facts |= _about_winner(view, winner)
    page = io.BytesIO()  # as one string, the page would take up to four bytes for each character
    _template().stream(facts).dump(page, "utf-8", errors="replace")
    return page.getvalue()


def write_report(run: Run) -> None:
    """Writes the report into the run's folder."""
    run.store.write(REPORT, render_report(run))
