"""`tune-run --detach` without a job: a driver in a session of its own, which outlives the terminal."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tuner.api import SIGNAL_EXIT_CODE
from tuner.errors import InputError
from tuner.record.run import Run, is_run
from tuner.storage.store import LocalStore, Store, open_store
from tuner.views.terminal.streams import say, write

DRIVER_LOG = "driver.log"
POLL_SECONDS = 0.2


def _new_log(store: Store) -> Path:
    """Returns a private, empty file. For a local run it lies beside the folder, which the driver has yet to make."""
    folder = store.root.parent if isinstance(store, LocalStore) else None
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(".log", ".tune-run-" if folder else "tune-run-", folder)
    except OSError as error:
        raise InputError(f"{store}: cannot write here: {error.strerror}. Choose another `storage`.") from None
    os.close(descriptor)
    return Path(name)


def _await_start(store: Store, driver: subprocess.Popen[bytes], run: Run | None) -> Run | None:
    """Returns the run once the new driver has recorded itself, or None if it has ended by then."""
    earlier = len(run.state.drivers) if run else 0
    while True:
        with suppress(subprocess.TimeoutExpired):
            driver.wait(POLL_SECONDS)
            return None
        if run:
            run.refresh()
        elif is_run(store):
            run = Run(store)
        if run and len(run.state.drivers) > earlier and run.phase == "running":
            return run


def detach(location: str, arguments: list[str]) -> int:
    """Starts `tune-run` in the background, and waits until it is searching, so that bad input is still seen here.

    Args:
        location: The run's folder or URI.
        arguments: For that `tune-run`.

    Returns:
        0 once the search is under way, or the exit code of a driver that has ended before.
    """
    store = open_store(location)
    run = Run(store) if is_run(store) else None
    log = _new_log(store)
    with log.open("ab") as stream:
        driver = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "tuner.cli.run", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )
    try:
        run = _await_start(store, driver, run)
    except BaseException:
        driver.terminate()  # nobody has been told of it yet
        log.unlink()
        raise
    if run is None:
        output = log.read_text(errors="replace").rstrip()
        log.unlink()
        if driver.returncode:
            write(output, sys.stderr)
        else:
            say(output)
        return driver.returncode if driver.returncode >= 0 else SIGNAL_EXIT_CODE - driver.returncode
    if isinstance(store, LocalStore):
        with suppress(OSError):  # the run's folder may be a link to another disk
            log = log.replace(store.root / DRIVER_LOG)
    quoted = shlex.quote(run.short_location)
    say(f"The search goes on in the background, as process {driver.pid}. Its output is in {log}.")
    say(f"Watch it:         tuner status {quoted} --watch")
    say(f"Save and stop it: tuner stop {quoted}")
    return 0
