"""A project folder to run real commands in, and a way to run a search in this process."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from tuner.cluster.runtime import compat
from tuner.core.decisions import Outcome
from tuner.engine.driver import Driver
from tuner.engine.inline import InlineBackend
from tuner.record.events import Event
from tuner.record.ledger.codec import encode_event
from tuner.spec.files.writer import as_yaml
from tuner.spec.search_file import load_search
from tuner.views.results import open_run
from tuner.views.terminal.progress import ProgressDisplay
from tuner.views.trackers import follower

ROOT = Path(__file__).parents[1]
TASKS = Path(__file__).parent / "tasks"
SCRIPTED = {
    "task": "scripted.py:Scripted",
    "base": {"x": 0.5, "scores": None, "fault": None, "fault_step": 2, "sleep": 0, "ballast": 1},
    "objective": {"metric": "score", "mode": "max"},
    "loop": {"length": "3 epochs"},
    "search": {"method": "queue", "verify": False},
}
NOISY = {
    "task": "noisy.py:Noisy",
    "base": {"lr": 0.01, "sleep": 0, "loader_workers": 0, "dropout": 0.2, "die_at": None, "raise_at": None},
    "objective": {"metric": "loss", "mode": "min"},
    "space": {"allocate|lr": {"loguniform": [1e-3, 0.1]}},
    "loop": {"length": "4 epochs"},
    "search": {"method": "random", "trials": 4, "halving": False, "verify": False},
    "plateau": False,
}
COUNTING = {
    "task": "counting.py:train",
    "base": {"x": 0.5, "fault": None, "fault_step": 0, "sleep": 0},
    "objective": {"metric": "score", "mode": "max"},
    "loop": {"length": "3 epochs"},
    "search": {"method": "queue"},
    "plateau": False,
}


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def runs_of(*entries):
    return [{f"allocate|{key}": value for key, value in entry.items()} for entry in entries]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        before = time.process_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "waited in vain"
        cost = time.process_time() - before
        time.sleep(min(0.05 + 10 * cost, 0.5))  # a costly look must not take the CPU from what it waits for


def lacks(program):
    """Skips the test, but fails it under .ci/run, which installs the program."""
    if os.environ.get("CI"):
        pytest.fail(f"needs {program}")
    pytest.skip(f"needs {program}")


def tune_run_with(module, **constants):
    """Returns the words that run `tune-run` with other values for a module's constants."""
    program = f"import {module} as module; vars(module).update({constants}); from tuner.cli.run import main; main()"
    return sys.executable, "-P", "-c", program


QUIET_TUNE_RUN = tune_run_with(follower.MODULE, MODULE="unhurried_follower")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def hash_under(seed):
    """Returns the hash of "word" in a process with this PYTHONHASHSEED."""
    command = [sys.executable, "-c", "print(hash('word'))"]
    return int(subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def outcomes(status):
    return [(trial["params"], trial["state"], trial["scores"]) for trial in status["trials"]]


@contextlib.contextmanager
def ray_cluster(**head):
    from ray.cluster_utils import Cluster

    class ClusterWithoutDashboard(Cluster):
        """Each node has the agent of a minimal installation, which starts in half the time and then rests."""

        def add_node(self, **options):
            with compat.FIND_MISSING_EXTRAS.patched(lambda _: ImportError), compat.only_essential_services({}):
                return super().add_node(**options)

    Path(tempfile.gettempdir(), "ray").mkdir(exist_ok=True)
    before = set(psutil.Process().children())
    small = {"object_store_memory": 10**8, "include_dashboard": False, "include_log_monitor": False}
    # Otherwise a head starts the dashboard's server and the autoscaler's monitor in any case, for 1.5 s of CPU time.
    # Ray then logs that the dashboard has failed, which does no harm.
    kind = Cluster if head.get("include_dashboard") else ClusterWithoutDashboard
    cluster = kind(initialize_head=True, head_node_args=small | head)
    own = set(psutil.Process().children()) - before
    try:
        yield cluster
    finally:
        family = [process for child in own if is_alive(child) for process in child.children(recursive=True)]
        cluster.shutdown()
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()


@contextlib.contextmanager
def signals_not_ignored():
    """Keeps a process that starts in the block from inheriting the signals that `nohup` or a shell's `&` ignores."""
    usual = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
    ignored = [number for number in usual if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a handler does not pass to a new program
    try:
        yield
    finally:
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)


class Crash(BaseException):
    """Stands for the driver's death."""


def as_on_disk(message, trial):
    """A message or an outcome as a dict, in the ledger's words."""
    if isinstance(message, Outcome):
        return {"event": "state", "trial": trial, **vars(message)}
    return encode_event(message) if isinstance(message, Event) else {"event": type(message).__name__, "trial": trial}


class SpiedDriver(Driver):
    """Runs a search inline, syncs after each message and shows it to a spy, and writes no report."""

    def __init__(self, spec, spy, retry_failed):
        backend = InlineBackend(spec)
        self.spy, self.make_executor = spy, backend.executor
        backend.executor = self.spied_executor
        super().__init__(spec, backend, ProgressDisplay(), retry_failed=retry_failed)

    def spied_executor(self, *arguments):
        self.executor = self.make_executor(*arguments)
        return self

    def execute(self, loop):
        on_report = loop.planner.on_report

        def on_spied_report(attempt, report):
            decision = on_report(attempt, report)
            for message in filter(None, [*report.messages, report.outcome]):
                self.recorder.flush(now=True)
                self.spy(as_on_disk(message, attempt.number))
            return decision

        loop.planner.on_report = on_spied_report
        self.executor.execute(loop)

    def run(self):
        tracking = self._spec.settings.tracking
        if any(getattr(tracking, key) for key in follower.TRACKERS):
            return super().run()
        with mock.patch("tuner.engine.driver.Follower"):  # a process that would only refresh the report
            return super().run()

    def _write_report(self):
        pass


class Project:
    def __init__(self, folder):
        self.folder = shutil.copytree(TASKS, folder, ignore=shutil.ignore_patterns("__pycache__"))
        self.file, self.run = folder / "search.yaml", folder / "runs" / "project"
        self._processes = []

    def write(self, search=SCRIPTED, /, **changes):
        self.file.write_text(as_yaml(merged(search, changes)))
        return self

    def inline(self, *overrides, spy=None, retry_failed=False):
        driven = SpiedDriver(load_search(self.file, overrides), spy or (lambda _: None), retry_failed).run()
        run = open_run(driven.store.location)
        run.state = driven.state  # as the driver left it
        return run

    def crash_inline(self, when):
        def spy(event):
            if when(event):
                raise Crash

        try:
            self.inline(spy=spy)
        except Crash:
            return True
        return False

    def start(self, *command, env=None, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        with signals_not_ignored():
            process = subprocess.Popen(
                list(map(str, command)), cwd=self.folder, env=os.environ | (env or {}), **streams | options
            )
        self._processes.append(process)
        return process

    def finish(self, process, code=0):
        stdout, stderr = process.communicate(timeout=240)
        assert process.returncode == code, f"{stdout}\n{stderr}"
        return subprocess.CompletedProcess(process.args, code, stdout, stderr)

    def call(self, *command, code=0, **options):
        return self.finish(self.start(*command, **options), code)

    def start_on(self, cluster, *arguments, **options):
        return self.start(*QUIET_TUNE_RUN, "search.yaml", "--address", cluster.address, *arguments, **options)

    def tune(self, cluster, *arguments, code=0, **options):
        return self.finish(self.start_on(cluster, *arguments, **options), code)

    def json(self, *arguments):
        return json.loads(self.call("tuner", *arguments, "--json").stdout)

    def status(self):
        return open_run(self.run).status() if (self.run / "run.json").exists() else {"trials": []}

    def wait_for_scores(self, count):
        wait_for(lambda: sum(len(trial["scores"]) for trial in self.status()["trials"]) >= count)

    def saved_files(self):
        return sorted(self.run.glob("trials/**/*.pt"))

    def notes(self, name):
        """What the tasks wrote down as they ran."""
        file = self.folder / f".{name}"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def end_processes(self):
        for process in self._processes:
            if process.poll() is None:
                process.send_signal(signal.SIGKILL)
                process.wait()
