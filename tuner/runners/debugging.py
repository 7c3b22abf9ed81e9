"""`tuner train`: one attempt in this process, with no planner. A task has further aids in `task/debugging.py`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tuner.core.decisions import Outcome
from tuner.planning.attempts import Attempt
from tuner.record.events import Event
from tuner.runners.base import WorkerContext
from tuner.runners.factory import create_runner
from tuner.runners.local_link import LocalLink
from tuner.runners.reporter import Reporter


def call_here(context: WorkerContext, attempt: Attempt, show: Callable[[Event], None]) -> tuple[Outcome, float | None]:
    """Runs the attempt, and returns how it ended and its score. Exceptions propagate."""
    link = LocalLink(show, context.store, attempt.pauses_at)
    reporter = Reporter(attempt, context.settings, link)
    with contextlib.chdir(context.code.working_folder):
        outcome = create_runner(context).run(attempt, reporter)
    if not link.decision:  # or else the next stage of a schedule starts from it
        link.delete_checkpoint()
    return outcome, reporter.score
