"""`tuner list`, `compare`, `logs` and `clean`."""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from tuner.cli.command import Command, WholeNumber, json_option, run_argument
from tuner.cli.terminal import opened, print_json
from tuner.errors import InputError
from tuner.record.text import counted, one_line, size_text
from tuner.record.values import as_json as strict_json
from tuner.views.terminal.streams import say, warn

if TYPE_CHECKING:
    from tuner.engine.cleaning import Cleaning
    from tuner.record.run import Run

POLL_SECONDS = 0.5
LARGEST_SHOWN = 5  # kinds of file, before cleaning


@click.command("list", cls=Command)
@click.argument("folder", required=False)
@json_option
def list_runs(folder: str | None, as_json: bool) -> None:
    """List the runs in a folder.

    FOLDER may be a URI. Its default is `runs`.
    """
    from tuner.storage.uris import is_uri
    from tuner.views.model.runs import RunList, default_folder
    from tuner.views.terminal.runs import list_lines

    if folder and not is_uri(folder) and not os.path.isdir(os.path.expanduser(folder)):
        raise InputError(f"{folder}: there is no such folder. Give the one that holds the runs, which is `storage`.")
    runs = RunList.near(folder or default_folder())
    rows = runs.rows()
    if as_json:
        print_json({"runs": [strict_json(asdict(row)) for row in rows]})
    elif rows:
        say("\n".join(list_lines(rows)))
    else:
        say(f"There are no runs in {runs.store}.")


@click.command(cls=Command)
@click.argument("locations", metavar="RUN RUN...", nargs=-1, required=True)
@json_option
def compare(locations: tuple[str, ...], as_json: bool) -> None:
    """Compare the winners, spaces, bases and code of runs.

    Each RUN is a folder or a URI.
    """
    from tuner.views.model import comparison
    from tuner.views.terminal.runs import comparison_lines

    if len(locations) < 2:
        raise InputError("Give at least two runs to compare. `tuner list` shows them.")
    compared = comparison.compare([opened(location) for location in locations])
    for warning in compared.warnings:
        warn(warning)
    if as_json:
        print_json(strict_json(asdict(compared)))
    else:
        say("\n".join(comparison_lines(compared)))


def _may_print_more(run: Run, number: int) -> bool:
    return run.is_live and not (run.state.has_trial(number) and run.trial(number).state.is_finished)


@click.command(cls=Command)
@run_argument
@click.argument("trial", type=WholeNumber(0))
@click.option("--follow", "-f", is_flag=True, help="Go on until the trial or the search ends")
@click.option("--rank", type=WholeNumber(0), default=0, metavar="N", help="Which process of a distributed trial")
def logs(location: str, trial: int, follow: bool, rank: int) -> None:
    """Show what a trial printed.

    RUN is its run's folder or URI, and TRIAL is its number.
    """
    from tuner.views.model.logs import read_log

    run = opened(location)
    if follow and run.is_live and not run.state.has_trial(trial):
        warn(f"trial {trial} has not started. Waiting for it, until the search ends.")
    offset = 0
    while True:
        is_last = not (follow and _may_print_more(run, trial))  # asked first, so that the last read misses nothing
        chunk = read_log(run.store, trial, offset, rank=rank)
        offset = chunk.end
        if chunk.text:
            say(chunk.text.removesuffix("\n"))
        if chunk.has_more:
            continue
        if is_last:
            break
        time.sleep(POLL_SECONDS)
        run.refresh()
    if chunk.unfinished:
        say(chunk.unfinished)
    if not chunk.size:
        warn(f"{one_line(run.trial(trial).label)} has printed nothing{f' in rank {rank}' if rank else ''}.")


def _largest_lines(sizes: dict[str, int]) -> list[str]:
    """Returns the files that take the most room. Those whose paths differ only in numbers and ids share a line."""
    alike = defaultdict(list)
    for path in sorted(sizes):
        alike[re.sub(r"[\da-f]{32}|\d+", "*", path)].append(path)
    totals = {pattern: sum(sizes[path] for path in paths) for pattern, paths in alike.items()}
    lines = []
    for pattern in sorted(totals, key=totals.__getitem__, reverse=True)[:LARGEST_SHOWN]:
        paths = alike[pattern]
        name = paths[0] if len(paths) == 1 else f"{pattern} ({counted(len(paths), 'file')})"
        lines.append(f"{size_text(totals[pattern]):>10}  {one_line(name)}")
    return lines


def _trackers_lines(cleaning: Cleaning) -> list[str]:
    if not cleaning.trackers_files:
        return []
    return [
        "What the trials' code logged to a tracker stays, since `tuner sync` may have to send it. "
        "Once that has succeeded, you can delete these yourself:",
        *_largest_lines(cleaning.trackers_files),
    ]


def _cleaning_lines(run: Run, cleaning: Cleaning) -> list[str]:
    lines = [
        f"This frees {size_text(cleaning.freed)} of the {size_text(cleaning.size)} in {run.short_location}, "
        f"by deleting {counted(len(cleaning.paths), 'file')} of saved state. The largest are:",
        *_largest_lines(cleaning.paths),
        f"The files of the winner, {one_line(cleaning.winner.label)}, stay. So do all scores, curves, logs and plots.",
    ]
    if written := sum(map(len, cleaning.script_files.values())):
        lines.append(f"It includes {counted(written, 'file')} that the other trials' code wrote by itself.")
    if paused := [trial for trial in cleaning.trials if not trial.state.is_finished]:
        lines.append(f"If the search goes on, {counted(len(paused), 'paused trial')} could only train from the start.")
    if run.state.tradeoffs.also and len(run.state.front()) > 1:
        lines.append("The other trials on the Pareto front lose their weights too. Export those that you need first.")
    return lines + _trackers_lines(cleaning)


@click.command(cls=Command)
@run_argument
@click.option("--yes", "-y", is_flag=True, help="Do not ask first")
def clean(location: str, yes: bool) -> None:
    """Free all of a run's saved state but the winner's.

    RUN is its folder or URI.
    """
    from tuner.engine import cleaning

    run = opened(location)
    plan = cleaning.plan_cleaning(run)
    if not plan.paths:
        nothing = f"There is nothing to free: {run.short_location} has no saved state but the winner's."
        say("\n".join([nothing, *_trackers_lines(plan)]))
        return
    say("\n".join(_cleaning_lines(run, plan)))
    try:
        is_wanted = yes or input("Delete them? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        say()
        raise InputError("There was no answer, so nothing was deleted. Add --yes to clean without asking.") from None
    if not is_wanted:
        say("Nothing was deleted.")
        return
    cleaning.clean(run, plan, say)
    say(f"Freed {size_text(plan.freed)}.")
