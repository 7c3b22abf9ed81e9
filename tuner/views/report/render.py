"""Renders a run's report: the page of `tuner ui` with its data inside it, as one HTML file that needs no network."""

from __future__ import annotations

from tuner.core.states import SearchState
from tuner.record.run import Run
from tuner.record.text import MAX_LISTED
from tuner.views.model.run import RunView
from tuner.views.report import REPORT
from tuner.views.web.feed import built
from tuner.views.web.run_parts import analysis_parts, run_parts
from tuner.views.web.shell import render_page
from tuner.views.web.trial_parts import trial_parts

RELOAD_SECONDS = 10


def render_report(run: Run, *, may_reload: bool = True) -> bytes:
    """Returns the page, in UTF-8. Only the leaders have pages of their own in it.

    Args:
        run: The run.
        may_reload: Whether the page of a running search reloads itself. Only the run's own copy is kept fresh.
    """
    view = RunView(run)
    feeds = {"run": built(run_parts(view)), "analysis": analysis_parts(view)}
    for trial in run.state.ranked()[:MAX_LISTED]:
        feeds[f"trial/{trial.number}"] = trial_parts(view, trial)
    reload_seconds = RELOAD_SECONDS if may_reload and run.phase is SearchState.RUNNING else None
    return render_page({"run": run.name, "reload_seconds": reload_seconds, "feeds": feeds})


def write_report(run: Run) -> None:
    """Writes the report into the run's folder."""
    run.store.write(REPORT, render_report(run))
