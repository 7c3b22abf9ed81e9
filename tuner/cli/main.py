"""The `tuner` command."""

from __future__ import annotations

import json
import shlex
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.api import export_best, load
from tuner.cli import across_runs
from tuner.cli.doctor import doctor
from tuner.cli.run import Overrides
from tuner.cli.terminal import (
    AsJson,
    RunArgument,
    collect_garbage_as_usual,
    collect_garbage_seldom,
    command_line,
    exit_codes,
    opened,
    print_json,
    run_app,
)
from tuner.cli.ui import ui
from tuner.errors import InputError
from tuner.views.terminal.streams import say, write

if TYPE_CHECKING:
    from tuner.views.results import RunResults

app = command_line(
    "Check a search file, debug its task, and read its runs. `tune-run FILE` runs it.", no_args_is_help=True
)
STARTER = Path(__file__).parent / "starter"


@app.command()
@exit_codes()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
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
@exit_codes()
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    overrides: Overrides = None,
    sample: Annotated[int, typer.Option(min=0, help="How many configs to show")] = 3,
    as_json: AsJson = False,
) -> None:
    """Validate a search file, and show some of its configs."""
    from tuner.cli.check import check_json, check_lines

    spec = load(file, overrides)
    if as_json:
        print_json(check_json(spec, sample))
    else:
        say("\n".join(check_lines(spec, sample)))


@app.command()
@exit_codes()
def convert(
    sweep: Annotated[Path, typer.Argument(metavar="SWEEP", help="A W&B sweep file, or the config of a Hydra sweep")],
    overrides: Overrides = None,
    program: Annotated[Path | None, typer.Option(metavar="SCRIPT", help="The script to run; Hydra needs it")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output")] = None,
) -> None:
    """Write the search file that a W&B or a Hydra sweep stands for."""
    from tuner.cli.convert import converted, write_new_file

    text = converted(sweep, overrides or [], program, output)
    if output:
        say(write_new_file(text, output, sweep, program))
    else:
        sys.stdout.buffer.write(text.encode())


@app.command()
@exit_codes()
def train(
    source: Annotated[str, typer.Argument(metavar="FILE", help="A search file, or a run")],
    overrides: Overrides = None,
    trial: Annotated[int | None, typer.Option(min=0, help="Train this trial of the run again")] = None,
    repeat: Annotated[int, typer.Option(min=0, help="Which fold or seed")] = 0,
    overfit: Annotated[bool, typer.Option("--overfit", help="Train and evaluate on the first batch alone")] = False,
    anomalies: Annotated[bool, typer.Option("--detect-anomalies", help="Stop where a NaN first appears")] = False,
    unused: Annotated[bool, typer.Option("--unused", help="List the parameters that get no gradient")] = False,
    profile: Annotated[Path | None, typer.Option(help="Write a trace of 20 updates to this file")] = None,
    output: Annotated[Path | None, typer.Option(help="Keep the weights and files in this folder")] = None,
) -> None:
    """Train a file's base config or a run's winner once."""
    from tuner.cli import train as training

    collect_garbage_as_usual()
    options = training.Options(trial, repeat, output, overfit, anomalies, unused, profile)
    training.train(source, overrides or [], options)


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
@exit_codes()
def status(
    location: RunArgument,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print every trial as CSV")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until the search stops")] = False,
    top: Annotated[int, typer.Option(min=1, help="How many trials the table shows")] = 20,
) -> None:
    """Show a run's leaderboard."""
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
@exit_codes()
def best(
    location: RunArgument,
    as_json: AsJson = False,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Write its weights and config here")] = None,
    apply: Annotated[Path | None, typer.Option(metavar="FILE", help="Write its values into this config")] = None,
    trial: Annotated[int | None, typer.Option(min=0, metavar="N", help="Take this trial for the winner")] = None,
    front: Annotated[bool, typer.Option("--front", help="List the Pareto front of objective.also")] = False,
) -> None:
    """Show a run's winner, export it, or apply it to a config."""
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
@exit_codes()
def stop(
    location: RunArgument,
    trial: Annotated[int | None, typer.Argument(metavar="[TRIAL]", help="Without it, the whole search stops")] = None,
) -> None:
    """Stop a trial of a running search, or the search itself."""
    from tuner.cli import steer

    say(steer.stop(opened(location), trial))


@app.command()
@exit_codes()
def add(
    location: RunArgument,
    values: Annotated[list[str], typer.Argument(metavar="KEY=VALUE", help="Such as lr=3e-4 name=hunch")],
) -> None:
    """Add a trial to a search. Keys that are left out have the base's values."""
    from tuner.cli import steer

    say(steer.add(opened(location), values))


@app.command()
@exit_codes()
def report(
    location: RunArgument,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: report.html in the run")] = None,
) -> None:
    """Write a run's report as one HTML file."""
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
@exit_codes()
def sync(location: RunArgument, overrides: Overrides = None) -> None:
    """Send Comet, W&B or MLflow whatever it lacks of a run."""
    from tuner.spec.command_line.overrides import parse_overrides
    from tuner.views.trackers.sync import sync_run

    say(sync_run(opened(location), parse_overrides(overrides or [])))


app.command()(ui)
app.command("list")(across_runs.list_runs)
app.command()(across_runs.compare)
app.command()(across_runs.logs)
app.command()(across_runs.clean)
app.command()(doctor)


@app.command()
@exit_codes()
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
    run_app(app, "tuner")


if __name__ == "__main__":
    main()
