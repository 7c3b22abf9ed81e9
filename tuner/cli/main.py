"""The `tuner` command."""

from __future__ import annotations

import json
import shlex
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner.api import export_best, load
from tuner.cli import across_runs
from tuner.cli.command import PATH, Group, WholeNumber, json_option, overrides_argument, run_argument
from tuner.cli.doctor import doctor
from tuner.cli.terminal import collect_garbage_as_usual, collect_garbage_seldom, opened, print_json
from tuner.cli.ui import ui
from tuner.errors import InputError
from tuner.views.terminal.streams import say, write

if TYPE_CHECKING:
    from tuner.views.results import RunResults

app = Group(help="Check a search file, debug its task, and read its runs. `tune-run FILE` runs it.")
STARTER = Path(__file__).parent / "starter"


@app.command()
@click.argument("folder", metavar="DIR", type=PATH)
def init(folder: Path) -> None:
    """Write a starter project."""
    names = ("search.yaml", "base.yaml", "task.py")
    if taken := [name for name in names if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]}: this file exists, and would be overwritten. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            (folder / name).write_bytes((STARTER / name).read_bytes())
    except OSError as error:
        raise InputError(f"{folder}: cannot write here: {error.strerror}. Choose another folder.") from None
    say(f"Wrote {', '.join(names)} in {folder}. Next:\n  tune-run {shlex.quote(str(folder / 'search.yaml'))}")


@app.command()
@click.argument("file", type=PATH)
@overrides_argument
@click.option("--sample", type=WholeNumber(0), default=3, show_default=True, metavar="N", help="Configs to show")
@json_option
def check(file: Path, overrides: tuple[str, ...], sample: int, as_json: bool) -> None:
    """Validate a search file, and show some of its configs.

    Each KEY is a path in the file, as in search.trials=60 base.lr=1e-3.
    """
    from tuner.cli.check import check_json, check_lines

    spec = load(file, overrides)
    if as_json:
        print_json(check_json(spec, sample))
    else:
        say("\n".join(check_lines(spec, sample)))


@app.command()
@click.argument("sweep", type=PATH)
@overrides_argument
@click.option("--program", type=PATH, metavar="SCRIPT", help="The script to run; Hydra needs it")
@click.option("--output", type=PATH, metavar="FILE", help="Default: standard output")
def convert(sweep: Path, overrides: tuple[str, ...], program: Path | None, output: Path | None) -> None:
    """Write the search file that a W&B or a Hydra sweep stands for.

    SWEEP is a W&B sweep file, or the config of a Hydra sweep.
    """
    from tuner.cli.convert import converted, write_new_file

    text = converted(sweep, list(overrides), program, output)
    if output:
        say(write_new_file(text, output, sweep, program))
    else:
        sys.stdout.buffer.write(text.encode())


@app.command()
@click.argument("source", metavar="FILE")
@overrides_argument
@click.option("--trial", type=WholeNumber(0), metavar="N", help="Train this trial of the run again")
@click.option("--repeat", type=WholeNumber(0), default=0, show_default=True, metavar="N", help="Which fold or seed")
@click.option("--overfit", is_flag=True, help="Train and evaluate on the first batch alone")
@click.option("--detect-anomalies", "anomalies", is_flag=True, help="Stop where a NaN first appears")
@click.option("--unused", is_flag=True, help="List the parameters that get no gradient")
@click.option("--profile", type=PATH, metavar="FILE", help="Write a trace of 20 updates to this file")
@click.option("--output", type=PATH, metavar="DIR", help="Keep the weights and files in this folder")
def train(source: str, overrides: tuple[str, ...], **options: Any) -> None:
    """Train a file's base config or a run's winner once.

    FILE is a search file, or a run. Each KEY is a path in the search file, as in base.lr=1e-3.
    """
    from tuner.cli import train as training

    collect_garbage_as_usual()
    training.train(source, list(overrides), training.Options(**options))


def _watch(run: RunResults, top: int) -> None:
    from tuner.views.terminal.leaderboard import status_lines
    from tuner.views.terminal.progress import as_screen, live_display

    shown: list[str] = []
    with live_display() or nullcontext() as live:
        while run.phase == "running":
            lines = status_lines(run, top)
            if live:
                live.update(as_screen(lines), refresh=True)
            elif lines[2:] != shown[2:]:
                say("\n".join([*lines, ""]))
            shown = lines
            time.sleep(1)
            run.refresh()


@app.command()
@run_argument
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print every trial as CSV")
@click.option("--watch", is_flag=True, help="Keep it up to date until the search stops")
@click.option("--top", type=WholeNumber(1), default=20, show_default=True, metavar="N", help="Trials in the table")
def status(location: str, as_json: bool, as_csv: bool, watch: bool, top: int) -> None:
    """Show a run's leaderboard.

    RUN is its folder or URI.
    """
    if as_json + as_csv + watch > 1:
        raise InputError("--json, --csv and --watch exclude each other. Choose one.")
    run = opened(location)
    if watch:
        _watch(run, top)
    if as_csv:
        from tuner.views.model.formats import write_csv
        from tuner.views.model.trials import TrialTable

        write_csv(TrialTable(run.state), sys.stdout)
    elif as_json:
        print_json(run.status())
    else:
        from tuner.views.terminal.leaderboard import status_lines

        say("\n".join(status_lines(run, top)))


@app.command()
@run_argument
@json_option
@click.option("--export", type=PATH, metavar="DIR", help="Write its weights and config here")
@click.option("--apply", type=PATH, metavar="FILE", help="Write its values into this config")
@click.option("--trial", type=WholeNumber(0), metavar="N", help="Take this trial for the winner")
@click.option("--front", is_flag=True, help="List the Pareto front of objective.also")
def best(location: str, as_json: bool, export: Path | None, apply: Path | None, trial: int | None, front: bool) -> None:
    """Show a run's winner, export it, or apply it to a config.

    RUN is its folder or URI.
    """
    from tuner.views.terminal.leaderboard import (
        front_lines,
        outcome_lines,
        trial_lines,
        warning_lines,
        winner_lines,
    )

    run = opened(location)
    if front:
        if export or apply or trial is not None:
            raise InputError("--front lists the trials. Leave it out to show, export or apply one with --trial N.")
        trials = run.front()
        if as_json:
            print_json({"trials": trials})
        else:
            say("\n".join(front_lines(run)))
        return
    result = run.best(trial)
    lines = [*outcome_lines(run), *winner_lines(run)] if trial is None else trial_lines(run, trial)
    if result["checkpoint"]:
        lines.insert(0, f"Weights: {result['checkpoint']}")
    if export:
        from tuner.runners.export.folder import MANIFEST
        from tuner.runners.export.model import score_line

        lines += [f"Wrote {file}" for file in [*export_best(run, export, trial), export / MANIFEST]]
        lines.append(score_line(run, trial))
        if as_json:
            write(lines[-1], sys.stderr)
    if not as_json and (export or not apply):
        say("\n".join([*lines, *warning_lines(run.warnings)]))
    if apply:
        from tuner.cli.apply import apply_values

        apply_values(run, trial, apply, say=partial(write, stream=sys.stderr if as_json else sys.stdout))
    if as_json:
        print_json(result)


@app.command()
@run_argument
@click.argument("trial", type=int, required=False)
def stop(location: str, trial: int | None) -> None:
    """Stop a trial of a running search, or the search itself.

    RUN is its folder or URI. Without the number of a TRIAL, the whole search stops.
    """
    from tuner.cli import steer

    say(steer.stop(opened(location), trial))


@app.command()
@run_argument
@click.argument("values", metavar="KEY=VALUE...", nargs=-1, required=True)
def add(location: str, values: tuple[str, ...]) -> None:
    """Add a trial to a search.

    RUN is its folder or URI. Give values such as lr=3e-4 name=hunch. Keys that are left out have the base's values.
    """
    from tuner.cli import steer

    say(steer.add(opened(location), list(values)))


@app.command()
@run_argument
@click.option("--output", type=PATH, metavar="FILE", help="Default: report.html in the run")
def report(location: str, output: Path | None) -> None:
    """Write a run's report as one HTML file.

    RUN is its folder or URI.
    """
    from tuner.views.report import REPORT
    from tuner.views.report.render import render_report

    run = opened(location)
    page = render_report(run, may_reload=output is None)
    target = output or run.store.address(REPORT)
    try:
        if output:
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_bytes(page)
        else:
            run.store.write(REPORT, page)
    except OSError as error:
        message = f"{target}: cannot be written: {error.strerror}. Name another file with --output."
        raise InputError(message) from None
    say(f"Wrote {target}")


@app.command()
@run_argument
@overrides_argument
def sync(location: str, overrides: tuple[str, ...]) -> None:
    """Send Comet, W&B or MLflow whatever it lacks of a run.

    RUN is its folder or URI. Each KEY is a setting of the trackers, as in tracking.comet=false.
    """
    from tuner.spec.command_line.overrides import parse_overrides
    from tuner.views.trackers.sync import sync_run

    say(sync_run(opened(location), parse_overrides(overrides)))


for command in (ui, across_runs.list_runs, across_runs.compare, across_runs.logs, across_runs.clean, doctor):
    app.add_command(command)


@app.command()
def schema() -> None:
    """Print the search file's JSON Schema."""
    from tuner.spec.schema import search_file_schema

    say(json.dumps(search_file_schema(), indent=2))


def main() -> None:
    """The entry point of `tuner`."""
    if sys.argv[1:2] == ["run"]:
        write(f"error: a search is run by another command: {shlex.join(['tune-run', *sys.argv[2:]])}", sys.stderr)
        sys.exit(InputError.exit_code)
    collect_garbage_seldom()
    app(prog_name="tuner")


if __name__ == "__main__":
    main()
