"""A search as it runs: a live leaderboard in a terminal or a notebook, and plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tuner.core.series import Series
from tuner.core.states import Cause, CheckOutcome, TrialState
from tuner.planning.faults import signature
from tuner.record.checks import warning_for
from tuner.record.events import (
    CardUsed,
    Checked,
    Event,
    FilesDeleted,
    FinalEvaluated,
    ModelBuilt,
    PassedOver,
    Restarted,
    RungsChanged,
    SeriesChosen,
    StateChanged,
    TrialEvent,
)
from tuner.record.state import RunState
from tuner.record.text import (
    counts_text,
    first_few,
    one_line,
    params_text,
    printable,
    rungs_text,
    score_text,
    trained_text,
)
from tuner.record.trials import TrialRecord
from tuner.secrets.redaction import redact
from tuner.views.analysis.idle_cards import why_idle
from tuner.views.analysis.values import TrialValues
from tuner.views.terminal import streams
from tuner.views.terminal.board import Board, NotebookBoard, is_in_notebook

if TYPE_CHECKING:
    from collections.abc import Callable

    from rich.live import Live
    from rich.text import Text

    from tuner.planning.status import SearchStatus

RETRIED = (Cause.LOST_WORKER, Cause.LOST_NODE, Cause.DAMAGED_FILE, Cause.TRANSIENT)
REDRAW_SECONDS = 0.25
LOG_TABLE_SECONDS = 30
IDLE_NOTE_SECONDS = 300  # by then the workers have started, and a long search can still be put right
MAX_DRAWING_SHARE = 0.02  # of the driver's time


def live_display() -> Live | None:
    """Returns a part of the screen that can be redrawn, or None if the output is no terminal."""
    if not sys.stdout.isatty():
        return None
    from rich.console import Console  # here, so that a search in a pipe or a job does not wait for it
    from rich.live import Live

    console = Console()
    if not console.is_interactive:
        return None
    return Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)


def as_screen(lines: list[str]) -> Text:
    """Returns lines for a live display, which must not wrap."""
    from rich.text import Text

    return Text("\n".join(lines), no_wrap=True, overflow="ellipsis")


class ProgressDisplay:
    """Shows the user what the driver is doing. See `Display` in the driver for when each method is called."""

    def __init__(self) -> None:
        self._state: RunState | None = None
        self._board: Board | None = None
        self._devices: set[str] = set()  # each is shown once
        self._live: Live | None = None
        self._notebook: NotebookBoard | None = None
        self._drawn_at = time.monotonic()
        self._draw_seconds = 0.0
        self._series_shown: str | None = None
        self._has_noted_idle_cards = False
        self._warned_of: set[str] = set()
        self._first_crashed: dict[str, int] = {}  # the number of the first trial with each kind of error

    def say(self, text: str) -> None:
        try:
            if self._live:
                self._live.console.out(printable(redact(text)), highlight=False)
            else:
                streams.say(text)
        except OSError:
            streams.drop_output()  # a search outlives the reader of its output

    def warn(self, text: str) -> None:
        if self._live:
            self.say(f"warning: {text}")
        else:
            streams.warn(text)

    def fail(self, text: str) -> None:
        with suppress(OSError):
            self.close()
            streams.write(f"error: {text}", sys.stderr)

    def begin(self, status: Callable[[], SearchStatus], dashboard: str | None) -> None:
        state = status().state
        self._state = state
        self._board = Board(status)
        if state.trials:
            self.say(f"Resuming from {counts_text(state.counts)}.")
        if state.series:
            self._show_series(state.series)
        if dashboard:
            self.say(f"Dashboard: http://{dashboard}  (sign in with the token that `ray get-auth-token` prints)")
        if is_in_notebook():
            self._notebook = NotebookBoard()
        elif live := live_display():
            self._live = live
            self._live.start()

    def close(self) -> None:
        """Takes the live leaderboard off the screen."""
        if self._notebook:
            self._notebook.show([])
            self._notebook = None
        if self._live:
            self._live.stop()
            self._live = None

    def show(self, event: Event) -> None:
        if isinstance(event, RungsChanged):
            self.say(rungs_text(event))
        if isinstance(event, CardUsed) and self._state:
            self._note_idle_cards(self._state)
        if self._state is None or not isinstance(event, TrialEvent):
            return
        trial = self._state.trial(event.trial)
        label = one_line(trial.label)
        if isinstance(event, StateChanged) and event.repeat_ended is TrialState.COMPLETED:
            self._warn_if_no_model(self._state, label)
        match event:
            case FinalEvaluated(error=str(error)):
                self._warn_once(f"The final evaluation of {label} failed; its score stands.", error)
            case Checked(outcome=CheckOutcome.FAILED):
                self._warn_once(warning_for(event))
            case Checked(outcome=CheckOutcome.SKIPPED):
                self.say(f"The {event.kind} check could not be made: {one_line(event.message, 400)}")
            case PassedOver():
                self.warn(f"{label} has the best score but cannot win: {event.reason}.")
            case FilesDeleted():
                self._warn_once(
                    "The run has outgrown keep.disk, so the largest files of losing trials are being deleted.",
                    "Their logs stay, and the ledger names each file that went.",
                )
            case SeriesChosen():
                self._show_series(self._state.series or event.series)
            case Restarted(is_rescored=True):
                pass  # the new series is shown
            case Restarted(seed=None):
                self.say(f"{label} resumes from its checkpoint: {one_line(event.reason)}")
            case Restarted():
                self.say(f"{label} starts again: {one_line(event.reason)}")
            case ModelBuilt():
                if event.device and event.device not in self._devices:
                    self._devices.add(event.device)
                    self.say(f"{label} trains on {one_line(event.device)}.")
                for warm_start in event.warm_starts:
                    self._warn_of_missing_keys(warm_start)
            case StateChanged(state=TrialState.PAUSED) if event.cause in RETRIED:
                self.warn(f"{label} will resume from its last good checkpoint: {one_line(event.reason)}.")
            case StateChanged() if event.state.is_finished and not self._live:
                self.say(self._ending_line(self._state, trial))

    def refresh(self) -> None:
        started = time.monotonic()
        interval = REDRAW_SECONDS if self._live or self._notebook else LOG_TABLE_SECONDS
        if self._board is None or started - self._drawn_at < max(interval, self._draw_seconds / MAX_DRAWING_SHARE):
            return
        self._draw(self._board)
        self._drawn_at = time.monotonic()
        self._draw_seconds = self._drawn_at - started

    def _draw(self, board: Board) -> None:
        if self._live:
            width, height = self._live.console.size
            screen = as_screen(["", *board.lines(width)][: height - 1])
            screen.highlight_regex(r"(?m)^trial .*$", "dim")
            screen.highlight_regex(r"(?m)^Best so far.*$", "bold")
            self._live.update(screen, refresh=True)
        elif self._notebook:
            self._notebook.show(board.lines(width=None))
        else:
            self.say("\n".join(["", *board.lines(width=None), ""]))

    def _note_idle_cards(self, state: RunState) -> None:
        if not self._has_noted_idle_cards and state.seconds > IDLE_NOTE_SECONDS and (advice := why_idle(state)):
            self._has_noted_idle_cards = True
            self.say(advice)

    def _show_series(self, series: Series) -> None:
        if series.name != self._series_shown:
            self._series_shown = series.name
            self.say(f"Scores come from `{one_line(series.name)}`, as in: {one_line(series.sample, 200)}")

    def _warn_of_missing_keys(self, warm_start: dict[str, Any]) -> None:
        lists = []
        for kind in ("missing", "unexpected"):
            if keys := warm_start[kind]:
                lists.append(f"{kind}: {first_few(keys)}")
        if lists:
            self._warn_once(f"The warm start from {warm_start['source']} left keys out.", "; ".join(lists))

    def _warn_if_no_model(self, state: RunState, label: str) -> None:
        if state.drivers[-1].command and not state.saves_models:
            self._warn_once(
                f"The script saved no model in {label}, so there will be none to export.",
                "Have it save one in ${trial_dir} or under a relative path, before it passes any loop.length.",
            )

    def _warn_once(self, text: str, detail: str = "") -> None:
        """Warns unless the same detail has been shown before or, without one, the same text."""
        if (detail or text) not in self._warned_of:
            self._warned_of.add(detail or text)
            self.warn(f"{text} {one_line(detail, 400)}".rstrip())

    def _ending_line(self, state: RunState, trial: TrialRecord) -> str:
        if trial.state.has_crashed:
            result = f"({self._cause_of_crash(trial)})"
        else:
            score = score_text(trial.score, trial.spread)
            result = f"at {trained_text(trial)}: {one_line(state.objective.metric)} {score}"
        values = TrialValues(state).shown(trial) if trial.may_be_baseline else trial.params
        return f"{one_line(trial.label)} {trial.state} {result}  {params_text(values)}".rstrip()

    def _cause_of_crash(self, trial: TrialRecord) -> str:
        """Returns a few words. The error itself is shown once, with the results."""
        first = self._first_crashed.setdefault(signature(trial), trial.number)
        if first != trial.number:
            return f"as trial {first} did"
        return trial.cause or one_line(trial.reason)
