"""The `tune-run` command."""

from __future__ import annotations

import gc
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tuner import api
from tuner.cli import terminal
from tuner.errors import InputError
from tuner.views.terminal import streams

app = terminal.command_line("")
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Paths in the file: search.trials=60 base.lr=1e-3")
]


def _say_how_to_resume() -> None:
    from tuner.cluster.runtime.environment import STARTED_BY_TUNER
    from tuner.engine.provenance import JOB_ORIGIN
    from tuner.storage.uris import without_secrets

    text = "Interrupted. To go on, run the same command again"
    if JOB_ORIGIN not in os.environ and STARTED_BY_TUNER not in os.environ:
        text += f":\n  {without_secrets(shlex.join(['tune-run', *sys.argv[1:]]))}"
    with suppress(OSError):  # the signal may have ended whatever read the output
        streams.write(text, sys.stderr)


@app.command()
@terminal.exit_codes()
def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The search file")],
    overrides: Overrides = None,
    address: Annotated[
        str | None,
        typer.Option(
            help="HOST:PORT or auto joins a cluster, http://HOST:8265 submits a job, and inline trains in this process"
        ),
    ] = None,
    storage: Annotated[str | None, typer.Option(help="The folder or URI that holds runs")] = None,
    name: Annotated[str | None, typer.Option(help="The run's name")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Leave a submitted job running, and return")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Train failed and diverged trials again")
    ] = False,
    no_dashboard: Annotated[
        bool, typer.Option("--no-dashboard", help="Start embedded Ray without its dashboard")
    ] = False,
) -> None:
    """Runs a search, or resumes it."""
    overrides = list(overrides or ())
    if no_dashboard:
        overrides.append("tracking.dashboard=false")
    spec = api.load(file, overrides, storage=storage, name=name)
    address = api.resolve_address(address)
    if address and api.is_job_address(address):
        from tuner.cluster.launch.job import submit

        raise typer.Exit(submit(spec, address, detach=detach, retry_failed=retry_failed, say=streams.say))
    if detach:
        raise InputError("--detach: only a submitted job can be left running. Add --address http://HOST:8265.")
    try:
        api.run_here(spec, address, retry_failed=retry_failed)
    except KeyboardInterrupt:
        _say_how_to_resume()
        raise


def main() -> None:
    """The entry point of `tune-run`."""
    try:
        terminal.run_app(app, "tune-run")
    finally:
        gc.freeze()  # or Python spends half a second collecting Ray's and pandas's modules on its way out


if __name__ == "__main__":
    main()
