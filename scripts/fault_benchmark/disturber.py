"""Keeps one search going through its faults, and counts those that have really landed."""

from __future__ import annotations

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from scripts.fault_benchmark.object_store import ObjectStore
from scripts.fault_benchmark.searches import Search
from scripts.fault_benchmark.trap import ANY_WRITE, RECORD, SAVE, STEP, UNPACKING, Trap

COMMANDS = Path(sys.executable).parent
PATIENCE_SECONDS = 600


class Stuck(Exception):
    """The search cannot be brought to its end."""


class Fault(NamedTuple):
    """Something to do to a process that is held in a write. `inject` returns whether it has landed."""

    name: str
    inject: Callable[[psutil.Process], bool]
    places: tuple[str, ...]
    weight: int


class Disturber:
    """Runs a search in a folder of its own, and starts it again after each fault that ends the driver, as a user would.

    Args:
        search: The search.
        folder: An empty folder. Its `disk` has the project, the temporary files and, unless it is on S3, the run.
        store: The S3, if the search is stored there.
        rng: Chooses the faults, and the writes in which they land.
    """

    def __init__(self, search: Search, folder: Path, store: ObjectStore | None, rng: random.Random) -> None:
        self.landed: Counter[str] = Counter()
        self.project = folder / "disk" / "project"
        self.log = folder / "driver.log"
        self._storage = store.uri if store else str(folder / "disk" / "runs")
        self.run = self._storage.replace("?", f"/{search.name}?") if store else f"{self._storage}/{search.name}"
        self._search = search
        self._store = store
        self._rng = rng
        self._trap = Trap(folder, folder / "disk")
        self._trials = search.file["search"]["trials"]
        self._is_disturbed = False  # whether the present driver has met a fault
        temporary = folder / "disk" / "tmp"
        temporary.mkdir(parents=True)
        self._variables = self._trap.variables | {
            "PROGRESS": str(folder / "disk" / "progress.txt"),
            "TMPDIR": str(temporary),
            "RAY_TMPDIR": str(folder),
        }

    def disturb(self, count: int) -> None:
        """Returns once this many faults have landed, and the search has then run to its end."""
        (self.project / "search.json").write_text(json.dumps(self._search.file))
        faults = self._faults()
        self._start()
        try:
            while self.landed.total() < count:
                (fault,) = self._rng.choices(faults, [fault.weight for fault in faults])
                self._inject(fault)
            while self._wait_for(self._has_exited) and not self._has_completed():
                self._start()
        finally:
            self._trap.release()
            self._driver.kill()

    def _faults(self) -> list[Fault]:
        """A restart takes longer than anything else, so the faults that cause one are rarer where it is slowest."""
        is_on_ray = self._search.executor == "ray"
        restarts = 1 if is_on_ray else 2
        anywhere = (SAVE, SAVE, STEP, ANY_WRITE) if self._store else (SAVE, SAVE, STEP, ANY_WRITE, RECORD)
        faults = [
            Fault("kill of the driver", self._kill_driver, anywhere, 2 * restarts),
            Fault("stop inside a save", self._signal, (SAVE,), restarts),
            Fault("stop inside a save", self._stop_search, (SAVE,), 1),
            Fault("stop inside a save", self._stop_trial, (SAVE,), 2),
            Fault("full disk", partial(self._break_disk, errno.ENOSPC, self._has_exited), anywhere, 2 * restarts),
            Fault("I/O error", partial(self._break_disk, errno.EIO, self._trap.has_refused), anywhere, 5),
        ]
        if self._search.is_command:
            faults.append(Fault("kill of the script", self._kill_script, (SAVE, STEP), 8))
        if is_on_ray:
            faults.append(Fault("kill of the worker", self._kill_worker, (SAVE, STEP), 12))
        if self._store:
            faults.append(Fault("outage of S3", self._break_store, (SAVE,), 3))
        return faults

    def _inject(self, fault: Fault) -> None:
        place = self._rng.choice(fault.places)
        self._trap.arm(place, self._rng.randint(1, 8))
        while self._wait_for(lambda: self._trap.holder or self._has_exited()) and not self._trap.holder:
            if self._has_completed():
                self._trials += 4
                self._trap.release()
                self._start()
                return  # the code may seldom make such a write, so another fault is drawn
            self._start()
        self._is_disturbed = True
        path = self._trap.held_path
        is_in_place = place != SAVE or not any(folder in path for folder in UNPACKING)
        with suppress(psutil.NoSuchProcess):
            if is_in_place and fault.inject(psutil.Process(self._trap.holder)):
                self.landed[fault.name] += 1
                self._note(f"{fault.name}, in a write to {path}")
        self._trap.release()

    def _start(self) -> None:
        command = [str(COMMANDS / "tune-run"), "search.json", f"search.trials={self._trials}"]
        command += ["--storage", self._storage]
        command += ["--no-dashboard"] if self._search.executor == "ray" else ["--address", "inline"]
        self._note("a new driver")
        self._is_disturbed = False
        with self.log.open("ab") as log:
            self._driver = subprocess.Popen(
                command,
                cwd=self.project,
                env=os.environ | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _note(self, text: str) -> None:
        with self.log.open("a") as log:
            print(f"=== {text}", file=log)

    def _has_exited(self) -> bool:
        return self._driver.poll() is not None

    def _wait_for(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Returns whether the condition came true in time. With no time given, it has to."""
        deadline = time.monotonic() + (seconds or PATIENCE_SECONDS)
        while not condition():
            if time.monotonic() > deadline:
                if seconds is None:
                    raise Stuck(f"nothing has happened for {PATIENCE_SECONDS} s")
                return False
            time.sleep(0.01)
        return True

    def _has_completed(self) -> bool:
        """Returns whether the driver that has just exited has finished the search."""
        code = self._driver.returncode
        if code and not self._is_disturbed and "Ray could not start" not in self.log.read_text()[-400:]:
            raise Stuck(f"a driver that met no fault exited with {code}")
        return code == 0 and (not self._is_disturbed or self._status()["state"] == "completed")

    def _tuner(self, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run([COMMANDS / "tuner", *arguments], capture_output=True)

    def _status(self) -> dict[str, Any]:
        return json.loads(self._tuner("status", self.run, "--json").stdout or '{"state": null, "trials": []}')

    def _kill_driver(self, held: psutil.Process) -> bool:
        if self._has_exited():
            return False
        self._driver.kill()
        self._driver.wait()
        return True

    def _kill_script(self, held: psutil.Process) -> bool:
        if held.cmdline()[1:2] != ["script.py"]:  # it is tuner's copy of the script's files that is held
            return False
        held.kill()
        return True

    def _kill_worker(self, held: psutil.Process) -> bool:
        for process in (held, *held.parents()):
            if process.pid == self._driver.pid:
                break
            if (parent := process.parent()) and parent.name() == "raylet":
                process.kill()
                return True
        return False

    def _signal(self, held: psutil.Process) -> bool:
        os.killpg(self._driver.pid, self._rng.choice([signal.SIGTERM, signal.SIGINT, signal.SIGHUP]))
        return self._hold_while_it_arrives()

    def _stop_search(self, held: psutil.Process) -> bool:
        return self._tuner("stop", self.run).returncode == 0 and self._hold_while_it_arrives()

    def _stop_trial(self, held: psutil.Process) -> bool:
        running = [trial["number"] for trial in self._status()["trials"] if trial["state"] == "running"]
        codes = [self._tuner("stop", self.run, str(number)).returncode for number in running]
        return 0 in codes and self._hold_while_it_arrives()

    def _hold_while_it_arrives(self) -> bool:
        """Keeps the save unfinished for longer than an order to stop takes to reach a trial."""
        self._wait_for(self._has_exited, 2)
        return True

    def _break_disk(self, error: int, is_over: Callable[[], bool], held: psutil.Process) -> bool:
        self._trap.break_disk(error)
        self._trap.release()
        self._wait_for(is_over, 3)
        self._trap.mend_disk()
        return self._trap.has_refused()

    def _break_store(self, held: psutil.Process) -> bool:
        assert self._store
        refusals = self._store.refusals
        self._store.is_down = True
        self._trap.release()
        self._wait_for(self._has_exited, 2)
        self._store.is_down = False
        return self._store.refusals > refusals
