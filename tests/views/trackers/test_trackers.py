"""What trackers share. The first test follows the recipe of docs/design.md, in a copy of the package."""

import inspect
import os
import shutil
import socket
import threading
from pathlib import Path

import pytest

from tests.support import COUNTING, ROOT, runs_of
from tests.views.trackers.conftest import TUNE_RUN
from tuner.spec.settings.blocks import Tracking
from tuner.views.trackers import follower, sending
from tuner.views.trackers.base import Tracker

TRACKER = """
from pathlib import Path

from tuner.views.trackers.base import Tracker
from tuner.views.trackers.journal import Cursor


class ScoreLines(Tracker):
    def __init__(self, run, settings):
        super().__init__(run, settings)
        self.cursors = Path(f"{settings}.cursors")
        for line in self.cursors.read_text().splitlines() if self.cursors.exists() else ():
            trial, *end = map(int, line.split())
            self.delivered[trial] = Cursor(*end)

    def deliver(self, trial, batch):
        points = [(entry.step, dict(self.journal.metrics(entry)).get("score")) for entry in self.journal.entries(batch)]
        with Path(self.settings).open("a") as file:
            for step, score in points:
                if score is not None:
                    print(trial.row.label, trial.config["x"], step, score, file=file)
        with self.cursors.open("a") as file:
            print(batch.trial, *batch.end, file=file)
"""
TASK = """
import tuner

def train(config):
    for epoch in (1, 2):
        tuner.report({"score": config["x"] * epoch})
"""


def add_line(file, line, *, after):
    text = file.read_text()
    assert text.count(after) == 1
    file.write_text(text.replace(after, f"{after}{line}\n"))


@pytest.mark.slow
def test_a_tracker_takes_three_files(project, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "tuner", copy / "tuner")
    (copy / "tuner/views/trackers/score_lines.py").write_text(TRACKER)
    entry = '    "lines": KnownTracker("The file of scores", "tuner.views.trackers.score_lines:ScoreLines"),'
    add_line(copy / "tuner/views/trackers/follower.py", entry, after="\nTRACKERS = {\n")
    settings = copy / Path(inspect.getfile(Tracking)).relative_to(ROOT)
    add_line(settings, "    lines: str | None = None", after=f'"""{Tracking.__doc__}"""\n')

    (project.folder / "linear.py").write_text(TASK)
    lines = tmp_path / "scores.txt"
    runs = [{"name": "first", "allocate|x": 1}, {"allocate|x": 3}]
    for count in (1, 2):  # the second search resumes the first
        project.write(task="linear.py:train", loop=None, runs=runs[:count], tracking={"lines": str(lines)})
        shown = project.call(*TUNE_RUN, env={"PYTHONPATH": f"{copy}{os.pathsep}{os.environ['PYTHONPATH']}"})
        assert shown.stderr == ""
    assert sorted(lines.read_text().splitlines()) == [
        "trial 0 (first) 1 1 1.0",
        "trial 0 (first) 1 2 2.0",
        "trial 1 3 1 3.0",
        "trial 1 3 2 6.0",
    ]


def test_a_delivery_that_fails_comes_again_and_no_other_does(project):
    class Flaky(Tracker):
        def deliver(self, trial, batch):
            tried.append(trial.row.number)
            if tried == [0, 1]:
                raise ConnectionError

    tried = []
    tracker = Flaky(project.write(runs=runs_of({"x": 1}, {"x": 2}, {"x": 3})).inline(), True)
    with pytest.raises(ConnectionError):
        tracker.catch_up(is_last=False)
    tracker.catch_up(is_last=False)
    tracker.catch_up(is_last=True)
    assert tried == [0, 1, 1, 2]


def test_the_last_round_is_not_waited_for_once_its_server_stops_answering(project, monkeypatch, caplog):
    class Hangs(sending.SendingTracker):
        address = None

        def deliver(self, trial, batch):
            pass

        def count_waiting(self):
            return 1

        def server(self):
            return self.address

        def send(self, running):
            self.address = f"http://127.0.0.1:{silent.getsockname()[1]}"
            is_over.wait()
            return sending.Result()

    run = project.write(COUNTING, runs=runs_of({"x": 1})).inline()
    monkeypatch.setattr(sending, "ANSWER_SECONDS", 0.01)
    monkeypatch.setattr(follower, "HANG_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(follower, "resolve_name", lambda _: Hangs)
    driver, is_over = follower._Driver(run.store.location), threading.Event()
    driver.has_finished.set()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        try:
            follower._Feed("mlflow", True, run, 0, driver).await_last_round()
        finally:
            is_over.set()
    assert caplog.messages[-2:] == ["MLflow has stopped answering. `tuner sync` sends the rest.", "caught up: mlflow"]
