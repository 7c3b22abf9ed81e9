import csv
import io
import json
import os
import pty
import re
from contextlib import suppress
from importlib import metadata

import pytest

import tuner
from tests.support import COUNTING, NOISY, ROOT, runs_of, wait_for

FINISHED_RUN = ROOT / "tests/fixtures/format-3/runs/project"


def test_check_parses_the_task_without_importing_it(project, tuner_command):
    (project.folder / "loud.py").write_text("open('imported', 'w')\nclass Loud: pass")
    project.write(NOISY, task="loud.py:Loud")
    samples = json.loads(tuner_command("check", "search.yaml", "--sample", 7, "--json").stdout)["samples"]
    assert len(samples) == 7 and all(sample["config"]["lr"] == sample["params"]["lr"] for sample in samples)
    assert "allocate|lr -> lr" in tuner_command("check", "search.yaml").stdout
    assert not (project.folder / "imported").exists()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import no_such_package\nclass T: pass", "No module named 'no_such_package'"),
        ("class T: pass", "class T(tuner.Task)"),
        ("class T(:", "broken.py:1"),
    ],
)
@pytest.mark.slow
def test_a_task_that_cannot_be_imported_is_bad_input(project, source, expected):
    (project.folder / "broken.py").write_text(source)
    shown = project.write(NOISY, task="broken.py:T").call("tune-run", "search.yaml", code=2)
    assert expected in shown.stderr and "Traceback" not in shown.stderr
    assert not project.run.exists()


@pytest.mark.slow
def test_errors_go_to_standard_error_with_their_exit_codes(project, tuner_command):
    shown = tuner_command("status", "nowhere", "--json", code=2)
    assert shown.stdout == "" and "there is no run here" in shown.stderr
    project.write(runs=runs_of({"fault": "raise"})).inline()
    assert "Did you mean" in tuner_command("status", "runs", code=2).stderr
    assert tuner_command("status", "project", code=2).stderr.endswith(f"Did you mean {project.run}?\n")
    assert project.call("tuner", "run", "a.yaml", code=2).stderr.endswith(": tune-run a.yaml\n")
    (project.folder / "own.yaml").write_text("fault: null\n")
    assert "trial 0 has failed" in tuner_command("best", project.run, "--trial", 0, "--apply", "own.yaml").stderr
    assert "not a valid whole number" in tuner_command("logs", project.run, "best", code=2).stderr
    assert "no winner" in tuner_command("best", project.run, code=1).stderr
    assert "would be overwritten" in tuner_command("init", ".", code=2).stderr


@pytest.mark.slow
def test_users_text_is_neither_a_formula_nor_an_escape(project, tuner_command):
    project.write(
        base={"text": ""},
        runs=[{"name": "=1+1", "allocate|text": "\x1b[2J[bold]", "allocate|x": -1}, {"allocate|text": "@cmd"}],
    ).inline()
    rows = list(csv.DictReader(io.StringIO(tuner_command("status", project.run, "--csv").stdout)))
    assert (rows[0]["text"], rows[1]["name"], rows[1]["x"]) == ("'@cmd", "'=1+1", "-1")
    assert "text=\\x1b[2J[bold]" in tuner_command("status", project.run).stdout


def test_a_terminal_gets_a_live_leaderboard_and_status_can_watch(project, cluster):
    project.write(
        COUNTING,
        base={"sleep": 0.4},
        runs=[{"name": "[red]one"}, {"allocate|x": 0.9}],
        search={"trials": 2, "concurrency": 1},
    )
    ours, theirs = pty.openpty()
    process = project.start_on(cluster, stdout=theirs, env={"TERM": "xterm", "COLUMNS": "120"})
    os.close(theirs)
    screen, watcher = b"", None
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
            if watcher is None and b"running" in screen:
                watcher = project.start("tuner", "status", project.run, "--watch")
    project.finish(process)
    assert re.search(rb"\[#+\.+\] \d+% .* about .* left", screen) and b"Best so far: trial 0 ([red]one)" in screen
    watched = project.finish(watcher).stdout
    assert "project is running" in watched and "project is completed" in watched


@pytest.mark.slow
def test_train_and_its_aids(project):
    (project.folder / "idle.py").write_text(
        "import torch\nfrom noisy import Noisy\n"
        "class Idle(Noisy):\n    def setup(self, *arguments):\n"
        "        super().setup(*arguments)\n        self.spare = torch.nn.Linear(1, 1, bias=False)\n"
    )
    project.write(NOISY, task="idle.py:Idle", base={"dropout": 0, "lr": 0.05})
    aids = ["--overfit", "--unused", "--profile", "trace.json"]
    process = project.start("tuner", "train", "search.yaml", "loop.length=40 epochs", *aids)
    shown = project.finish(process).stdout
    assert float(shown.split()[-1]) < 1e-3
    assert "no gradient: spare.weight\n" in shown
    assert any(
        "addmm" in event["name"] for event in json.loads((project.folder / "trace.json").read_text())["traceEvents"]
    )
    assert {step["pid"] for step in project.notes("steps")} == {process.pid}
    assert not project.run.parent.exists()


def test_a_trial_that_failed_before_any_save_says_so_at_its_export(project, tuner_command):
    (project.folder / "broken.py").write_text("def train(config):\n    raise ValueError('no data')\n")
    project.write(task="broken.py:train", loop=None, runs=[{}]).inline()
    shown = tuner_command("best", project.run, "--trial", 0, "--export", "out", code=1).stderr
    assert "trial 0 has failed, and has no weights: ValueError: no data" in shown


CHATTY = """
import pathlib, time

def train(config):
    pathlib.Path({began!r}).touch()
    while not pathlib.Path({closed!r}).exists():
        time.sleep(0.01)
    print("score=1", flush=True)
    return 1

if __name__ == "__main__":
    train({{}})
"""


@pytest.mark.slow
@pytest.mark.parametrize("code", [{"task": "chatty.py:train"}, {"command": "python chatty.py"}])
def test_an_inline_trial_outlives_the_reader_of_its_output(project, tmp_path, code):
    began, closed = tmp_path / "began", tmp_path / "closed"
    (project.folder / "chatty.py").write_text(CHATTY.format(began=str(began), closed=str(closed)))
    project.write({"objective": {"metric": "score", "mode": "max"}, "search": {"method": "queue"}}, runs=[{}], **code)
    process = project.start("tune-run", "search.yaml", "--address", "inline")
    wait_for(began.exists)
    process.stdout.close()
    closed.touch()
    assert process.wait() == 0
    assert [trial["score"] for trial in project.status()["trials"]] == [1]


def test_train_shows_where_the_code_read_past_the_end_of_a_file(project, tuner_command):
    (project.folder / "empty.py").write_text("import pickle\ndef train(config):\n    pickle.loads(b'')\n")
    project.write(task="empty.py:train", loop=None, runs=[{}])
    shown = tuner_command("train", "search.yaml", code=1).stderr
    assert "pickle.loads" in shown and shown.endswith("EOFError: Ran out of input\n")


@pytest.mark.slow
def test_train_repeats_a_trial_and_finds_anomalies(project, tuner_command):
    score = project.write(NOISY).inline().trial(2).score
    assert f"Completed: loss {score:.5g}\n" in tuner_command("train", project.run, "--trial", 2).stdout
    task = tuner.load_best(project.run.with_name("project-retrained"))
    assert task.evaluate(task.trial)["loss"] == score
    project.write(base={"fault": "nan"}, runs=[{}])
    assert "returned nan values" in project.call("tuner", "train", "search.yaml", "--detect-anomalies", code=1).stderr


@pytest.mark.slow
def test_every_command_tells_its_version_and_can_be_verbose(project):
    for command in ("tuner", "tune-run"):
        assert project.call(command, "--version").stdout == f"tuner {metadata.version('tuner')}\n"
    for arguments in (["--verbose", "status", "nowhere"], ["status", "nowhere", "-v"]):
        assert "Traceback" in project.call("tuner", *arguments, code=2).stderr


@pytest.mark.parametrize(
    ("command", "code", "unneeded"),
    [
        (["tuner", "--help"], 0, {"tuner.record.events", "yaml"}),
        (["tuner", "check", "search.yaml"], 0, {"numpy", "tuner.record.events"}),
        (["tuner", "status", FINISHED_RUN], 0, {"numpy", "pydantic", "yaml"}),
        (["tuner", "best", FINISHED_RUN], 0, set()),
        (["tuner", "schema"], 0, set()),
        (["tune-run", "search.yaml", "search.trails=2"], 2, set()),
    ],
)
def test_a_quick_command_imports_only_what_it_needs(project, command, code, unneeded):
    shown = project.write(NOISY).call(*command, code=code, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {*unneeded, "ray", "torch", "optuna"}
