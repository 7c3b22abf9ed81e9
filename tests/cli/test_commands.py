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
from tests.support import NOISY, runs_of

HEAVY = "import sys; print(sorted({'ray', 'torch', 'optuna'} & set(sys.modules)))"


def modules_after(project, *arguments, entry="tuner.cli.main"):
    script = f"import atexit; atexit.register(exec, {HEAVY!r}, {{}}); from {entry} import main; main()"
    return project.start("python", "-c", script, *arguments).communicate()[0].splitlines()[-1]


@pytest.mark.slow
def test_reading_and_refusing_load_neither_ray_nor_torch(project):
    project.write(NOISY, search={"trials": 1}).inline()
    for arguments in (["--help"], ["check", "search.yaml"], ["status", project.run], ["best", project.run], ["schema"]):
        assert modules_after(project, *arguments) == "[]"
    assert modules_after(project, "search.yaml", "search.trails=2", entry="tuner.cli.run") == "[]"


@pytest.mark.slow
def test_check_parses_the_task_without_importing_it(project):
    (project.folder / "loud.py").write_text("open('imported', 'w')\nclass Loud: pass")
    project.write(NOISY, task="loud.py:Loud")
    samples = project.json("check", "search.yaml", "--sample", 7)["samples"]
    assert len(samples) == 7 and all(sample["config"]["lr"] == sample["params"]["lr"] for sample in samples)
    assert "allocate|lr -> lr" in project.call("tuner", "check", "search.yaml").stdout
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
def test_errors_go_to_standard_error_with_their_exit_codes(project):
    shown = project.call("tuner", "status", "nowhere", "--json", code=2)
    assert shown.stdout == "" and "there is no run here" in shown.stderr
    project.write(runs=runs_of({"fault": "raise"})).inline()
    assert "Did you mean" in project.call("tuner", "status", "runs", code=2).stderr
    assert "no winner" in project.call("tuner", "best", project.run, code=1).stderr
    assert "would be overwritten" in project.call("tuner", "init", ".", code=2).stderr


@pytest.mark.slow
def test_users_text_is_neither_a_formula_nor_an_escape(project):
    project.write(
        base={"text": ""},
        runs=[{"name": "=1+1", "allocate|text": "\x1b[2J[bold]", "allocate|x": -1}, {"allocate|text": "@cmd"}],
    ).inline()
    rows = list(csv.DictReader(io.StringIO(project.call("tuner", "status", project.run, "--csv").stdout)))
    assert (rows[0]["text"], rows[1]["name"], rows[1]["x"]) == ("'@cmd", "'=1+1", "-1")
    assert "text=\\x1b[2J[bold]" in project.call("tuner", "status", project.run).stdout


def test_a_terminal_gets_a_live_leaderboard_and_status_can_watch(project, cluster):
    project.write(
        base={"sleep": 0.2}, runs=[{"name": "[red]one"}, {"allocate|x": 0.9}], search={"trials": 2, "concurrency": 1}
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


@pytest.mark.slow
def test_train_repeats_a_trial_and_finds_anomalies(project):
    score = project.write(NOISY).inline().trial(2).score
    assert f"Completed: loss {score:.5g}\n" in project.call("tuner", "train", project.run, "--trial", 2).stdout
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
    ("arguments", "unneeded"),
    [
        (["--help"], {"tuner.record.events", "yaml"}),
        (["check", "search.yaml"], {"numpy", "tuner.record.events"}),
        (["status", "RUN"], {"numpy", "tuner.spec.settings.blocks", "yaml"}),
    ],
)
def test_a_quick_command_imports_only_what_it_needs(project, monkeypatch, arguments, unneeded):
    project.write(NOISY, search={"trials": 2}).inline()
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    shown = project.call("tuner", *(project.run if each == "RUN" else each for each in arguments))
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {*unneeded, "ray", "torch"}
