"""The `tune-run` command."""

from __future__ import annotations

import gc
import json
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.exceptions import Exit

from tuner import api
from tuner.cli.command import PATH, Command, overrides_argument
from tuner.errors import InputError, TunerError
from tuner.views.terminal import streams

if TYPE_CHECKING:
    from tuner.spec.search_file import SearchFile


def _say_how_to_resume() -> None:
    from tuner.cluster.runtime.environment import STARTED_BY_TUNER
    from tuner.engine.provenance import JOB_ORIGIN
    from tuner.storage.uris import without_secrets

    text = "Interrupted. To go on, run the same command again"
    if JOB_ORIGIN not in os.environ and STARTED_BY_TUNER not in os.environ:
        text += f":\n  {without_secrets(shlex.join(['tune-run', *sys.argv[1:]]))}"
    with suppress(OSError):  # the signal may have ended whatever read the output
        streams.write(text, sys.stderr)


@contextmanager
def _status_as_only_output(location: str) -> Iterator[None]:
    """Sends all output to standard error, and prints the run's status at the end, unless the input was bad."""
    from tuner.views.results import open_run

    def print_status() -> None:
        print(json.dumps(open_run(location).status(), allow_nan=False), file=output)

    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)  # for good, since a trial's code in this process may still print as Python exits
        try:
            yield
        except (TunerError, KeyboardInterrupt, Exit) as error:
            if getattr(error, "exit_code", None) != InputError.exit_code:
                with suppress(TunerError):  # there may be no run yet, and the first error says more
                    print_status()
            raise
        print_status()


def _start(spec: SearchFile, address: str | None, *, arguments: list[str] | None, retry_failed: bool) -> int:
    """Runs the search, or with `arguments` leaves a `tune-run` with those running. Returns the exit code."""
    if address and api.is_job_address(address):
        from tuner.cluster.launch.job import submit

        return submit(spec, address, detach=arguments is not None, retry_failed=retry_failed, say=streams.say)
    if arguments is not None:
        from tuner.cli.detach import detach

        return detach(spec.location, arguments)
    try:
        api.run_here(spec, address, retry_failed=retry_failed)
    except KeyboardInterrupt:
        _say_how_to_resume()
        raise
    return 0


@click.command(cls=Command)
@click.argument("file", type=PATH)
@overrides_argument
@click.option(
    "--address",
    metavar="ADDRESS",
    help="HOST:PORT or auto joins a cluster, http://HOST:8265 submits a job, and inline trains in this process",
)
@click.option("--storage", metavar="FOLDER", help="The folder or URI that holds runs")
@click.option("--name", metavar="NAME", help="The run's name")
@click.option("--detach", is_flag=True, help="Leave the search running, and return")
@click.option("--json", "as_json", is_flag=True, help="Print only the final status, as JSON")
@click.option("--retry-failed", is_flag=True, help="Train failed and diverged trials again")
@click.option("--no-dashboard", is_flag=True, help="Start embedded Ray without its dashboard")
def app(
    file: Path,
    overrides: tuple[str, ...],
    address: str | None,
    storage: str | None,
    name: str | None,
    detach: bool,
    as_json: bool,
    retry_failed: bool,
    no_dashboard: bool,
) -> None:
    """Run the search in FILE, or resume it.

    Each KEY is a path in the file, as in search.trials=60 base.lr=1e-3.
    """
    if no_dashboard:
        overrides += ("tracking.dashboard=false",)
    spec = api.load(file, overrides, storage=storage, name=name)
    address = api.resolve_address(address)
    if detach and as_json and api.is_job_address(address):
        raise InputError("--json: a job that was only submitted has no status yet. Ask `tuner status --json` later.")
    arguments = None
    if detach:
        options = {"address": address or "local", "storage": storage, "name": name}
        arguments = [f"--{option}={value}" for option, value in options.items() if value is not None]
        flags = {"--retry-failed": retry_failed, "--verbose": logging.getLogger("tuner").isEnabledFor(logging.DEBUG)}
        arguments += [*filter(flags.__getitem__, flags), "--", str(file), *overrides]
    with _status_as_only_output(spec.location) if as_json else nullcontext():
        if exit_code := _start(spec, address, arguments=arguments, retry_failed=retry_failed):
            raise Exit(exit_code)


def main() -> None:
    """The entry point of `tune-run`."""
    try:
        app(prog_name="tune-run")
    finally:
        gc.freeze()  # or Python spends half a second collecting Ray's and pandas's modules on its way out


if __name__ == "__main__":
    main()
