import json
import os
import re
import shutil
import threading
import time
from dataclasses import replace

import psutil
import pytest

import tuner
from tests.support import COUNTING, ROOT, is_alive, merged, runs_of, wait_for
from tuner.record.ledger.segments import LedgerWriter
from tuner.storage.lock import acquire_lock
from tuner.storage.store import open_store
from tuner.views.model.logs import read_log
from tuner.views.model.runs import run_row
from tuner.views.terminal.runs import list_lines

QUEUE = merged(COUNTING, {"runs": runs_of({"x": 0.1}, {"x": 0.7}, {"x": 0.3})})
HALVING = merged(
    COUNTING,
    {
        "space": {"allocate|x": {"uniform": [0, 1]}},
        "loop": {"length": "9 epochs"},
        "search": {"method": "auto", "budget": "40 epochs"},
    },
)
SCRIPT = """
import pathlib, sys
x = float(sys.argv[1])
for epoch in range(2):
    print(f"epoch {epoch} score {x + epoch}", flush=True)
for name in ("model.pt", "loss.png", "config.json", "train.log"):
    pathlib.Path(name).write_text(name * 50)
"""


def saved_by(run):
    return sorted({file.relative_to(run).parts[1] for file in run.glob("trials/*/**/*") if "checkpoint" in file.name})


def fixture_run(project, name):
    shutil.copytree(ROOT / "tests/fixtures" / name, project.folder, dirs_exist_ok=True)


@pytest.mark.slow
def test_a_list_has_a_row_for_every_run_however_it_ended(project, tuner_command):
    project.write(QUEUE).inline(("name", "whole"))
    project.crash_inline(lambda event: event["event"] == "evaluation" and event["trial"] == 1)
    runs = project.run.parent
    shutil.copytree(ROOT / "tests/fixtures/format-1/runs/project", runs / "old?")
    for name in ("torn", "cut", "unmarked", "garbled"):
        shutil.copytree(runs / "whole", runs / name)
    (runs / "torn/ledger/000001.jsonl").write_text("nonsense\n")
    (runs / "cut/ledger/000001.jsonl").write_text('{"n":0,"ev')
    (runs / "unmarked/run.json").unlink()
    (runs / "garbled/run.json").write_text("{")
    (runs / "notes").mkdir()

    rows = {row["name"]: row for row in json.loads(tuner_command("list", "--json").stdout)["runs"]}
    assert {name: (row["state"], row["trials"]) for name, row in rows.items()} == {
        "whole": ("completed", 3),
        "project": ("interrupted", 2),
        "old?": ("completed", 3),
        "torn": ("damaged", 0),
        "cut": ("damaged", 0),
        "unmarked": ("damaged", 0),
        "garbled": ("damaged", 0),
    }
    whole = rows["whole"]
    assert (whole["score"], whole["gain"]) == pytest.approx((0.73, 0.6))
    assert whole["bytes"] == sum(file.stat().st_size for file in (runs / "whole").rglob("*") if file.is_file())
    assert whole["updated"] == pytest.approx(time.time(), abs=600)
    assert 0 < rows["project"]["progress"] < 1
    text = tuner_command("list", runs).stdout
    assert "garbled/run.json: this file is damaged" in text
    assert re.search("No search is on record.*torn/ledger/000001.jsonl:1: this line is damaged", text)
    assert "cut: its ledger is empty, or has no whole line" in text
    assert "no such folder" in tuner_command("list", "rnus", code=2).stderr


@pytest.mark.slow
def test_a_comparison_shows_what_differs_and_nothing_else(project, tuner_command):
    project.write(QUEUE).inline(("name", "a"))
    with (project.folder / "counting.py").open("a") as file:
        file.write("LATER = 1\n")
    project.write(QUEUE, base={"fault_step": 5}, space={"allocate|x": [0.9]}, search={"method": "grid", "retries": 2})
    project.inline(("name", "b"))

    compared = json.loads(tuner_command("compare", "runs/a", "runs/b", "--json").stdout)
    assert [winner["values"] for winner in compared["winners"]] == [{"x": 0.7}, {"x": 0.9}]
    assert {part: [(d["key"], d["values"]) for d in compared[part]] for part in ("space", "base", "settings")} == {
        "space": [("allocate|x", [None, [0.9]])],
        "base": [("fault_step", [0, 5])],
        "settings": [("search.method", ["queue", "grid"])],
    }
    assert [file["path"] for file in compared["code"]] == ["counting.py"]
    assert "\n+LATER = 1" in tuner_command("compare", "runs/a", "runs/b").stdout

    shutil.rmtree(project.folder / "runs/a/code")
    result = tuner_command("compare", "runs/a", "runs/b")
    assert "code cannot be compared" in result.stderr
    assert "The same in all: environment." in result.stdout
    assert "at least two" in tuner_command("compare", "runs/a", code=2).stderr


def test_a_log_reads_the_same_in_any_pieces(tmp_path):
    store = open_store(tmp_path)
    output = b"\x1b[31mred\x1b[0m\r\n 10%\r100%\n\xc3\xa9\x07\nlast 1\rlast 2"
    for name, part in {"2.9-000000": output[:9], "2.10-000000": output[9:26], "11.1-000000": output[26:]}.items():
        store.write(f"trials/0003/output-{name}.log", part)
    store.write("trials/0003/output-rank1.log", b"other\n")
    for limit in range(14, 50):
        chunks = [read_log(store, 3, limit=limit)]
        while chunks[-1].has_more:
            chunks.append(read_log(store, 3, chunks[-1].end, limit=limit))
        assert ("".join(chunk.text for chunk in chunks), chunks[-1].unfinished) == ("red\n100%\né\\x07\n", "last 2")
    assert read_log(store, 3, -19).text == "é\\x07\n"
    assert read_log(store, 3, rank=1).text == "other\n"


@pytest.mark.slow
def test_logs_are_kept_inline_and_followed_to_the_end(project, tuner_command):
    project.write(QUEUE).crash_inline(lambda event: event["event"] == "evaluation" and event["trial"] == 1)
    assert tuner_command("logs", project.run, 1, "--follow").stdout == "starting with x=0.7\n"
    assert "there is no trial 9" in tuner_command("logs", project.run, 9, code=2).stderr

    def print_more_and_end():
        with (project.run / "trials/0001/output.log").open("a") as log:
            log.write("more\nunfinished")
        lock.release()

    lock = acquire_lock(open_store(project.run), print)
    assert "is running" in tuner_command("clean", project.run, "--yes", code=2).stderr
    threading.Timer(0.2, print_more_and_end).start()
    assert tuner_command("logs", project.run, 1, "--follow").stdout == "starting with x=0.7\nmore\nunfinished\n"

    lock = acquire_lock(open_store(project.run), print)
    threading.Timer(0.2, lock.release).start()
    waited = tuner_command("logs", project.run, 9, "--follow", code=2).stderr
    assert re.search("Waiting for it(?s:.*)there is no trial 9", waited)


def test_a_stopped_search_is_listed_so_and_secrets_are_not_called_the_same(project, tuner_command):
    project.write(QUEUE, base={"password": "correct-horse-9"}).inline()
    assert "may differ unseen: base.password" in tuner_command("compare", project.run, project.run).stderr
    assert " completed " in tuner_command("list").stdout
    stopped = replace(run_row(tuner.open_run(project.run)), reason="was stopped by `tuner stop`")
    assert " stopped " in list_lines([stopped])[1]


def test_cleaning_asks_first_and_leaves_the_record_and_the_winner(project, tuner_command):
    before = project.write(QUEUE).inline().status()
    assert "Add --yes" in tuner_command("clean", project.run, code=2).stderr
    asked = tuner_command("clean", project.run, input="n\n").stdout
    assert re.search(r"largest are:\n.*B  trials/\*/.* \(\d files\)\n(?s:.*)Delete them.*Nothing was deleted", asked)
    assert saved_by(project.run) == ["0000", "0001", "0002"]

    assert "Freed" in tuner_command("clean", project.run, input="y\n").stdout
    assert saved_by(project.run) == ["0001"]
    assert project.status() == before
    assert (tuner.load_best(project.run) / "steps").read_text() == "3"
    assert "`tuner clean` has freed" in tuner_command("best", project.run, "--trial", 2, "--export", "x", code=1).stderr
    assert "nothing to free" in tuner_command("clean", project.run).stdout


@pytest.mark.slow
def test_cleaning_spares_all_while_the_winners_weights_are_damaged(project, tuner_command):
    run = project.write(QUEUE).inline()
    weights = project.run / run.weights(run.winner()).path
    weights.write_bytes(weights.read_bytes()[::-1])
    assert "missing or damaged" in tuner_command("clean", project.run, "--yes", code=2).stderr
    assert saved_by(project.run) == ["0000", "0001", "0002"]


@pytest.mark.slow
def test_cleaning_a_damaged_run_leaves_the_files_that_no_line_names(project, tuner_command):
    project.write(QUEUE).inline()
    ledger = project.run / "ledger/000001.jsonl"
    lines = ledger.read_text().splitlines(keepends=True)
    ledger.write_text("".join(line.replace('"trial":1,', '"trial":?,') for line in lines))
    tuner_command("clean", project.run, "--yes")
    assert saved_by(project.run) == ["0001", "0002"]


def test_a_killed_search_goes_on_after_cleaning_with_its_clock_and_its_results(project, tuner_command, capsys):
    project.write(QUEUE).crash_inline(lambda event: event["event"] == "checkpoint" and event["trial"] == 2)
    seconds = tuner.open_run(project.run).state.seconds
    assert "1 paused trial could only train from the start" in tuner_command("clean", project.run, "--yes").stdout
    assert tuner.open_run(project.run).state.seconds == seconds

    trials = project.inline().status()["trials"]
    assert "trial 2 starts again: `tuner clean` has freed its saved state" in capsys.readouterr().out
    assert trials[2]["scores"] == pytest.approx([0.31, 0.32, 0.33])


@pytest.mark.slow
def test_paused_trials_keep_their_scores_after_cleaning_until_they_are_resumed(project, tuner_command):
    before = project.write(HALVING).inline().status()
    paused = [trial["number"] for trial in before["trials"] if trial["state"] == "paused"]
    tuner_command("clean", project.run, "--yes")
    assert project.inline().status() == before

    run = project.inline(("search.budget", "70 epochs"))
    untouched = [number for number in paused if not run.trial(number).restarts]
    assert untouched
    assert all(run.trial(number).scores == before["trials"][number]["scores"] for number in untouched)
    assert (run.phase, (tuner.load_best(run) / "steps").read_text()) == ("completed", "9")


@pytest.mark.slow
def test_cleaning_frees_a_scripts_own_models_and_keeps_its_plots(project, tuner_command):
    (project.folder / "script.py").write_text(SCRIPT)
    search = {key: value for key, value in QUEUE.items() if key not in ("task", "loop", "base")}
    project.write(search, command="python script.py ${x}").inline()
    tuner_command("clean", project.run, "--yes")
    left = {file.name for file in (project.run / "trials/0000").rglob("*")}
    assert {"loss.png", "config.json", "train.log"} <= left
    assert not [name for name in left if name.endswith((".pt", ".tar"))]
    tuner_command("best", project.run, "--export", "best")
    assert (project.folder / "best/model.pt").exists()
    assert "epoch 1 score 1.1" in tuner_command("logs", project.run, 0).stdout


def test_cleaning_keeps_what_a_tracker_may_still_need(project, tuner_command):
    run = project.write(QUEUE).inline()
    stores = [f"mlruns/0/{'ab12' * 8}/artifacts", "wandb/offline-run-1-a/files/media/audio"]
    others = ["mlruns/0/models/m-1/artifacts", "wandb/offline-run-1-a/files"]  # which are never sent
    files = [project.run / "trials/0000/work" / folder / "state.bin" for folder in stores + others]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("state")
    assert "It includes 4 files" in tuner_command("clean", project.run, input="n\n").stdout

    driver = run.state.drivers[-1]
    writer = LedgerWriter(run.reader)
    for tracking in ({"mlflow": {}, "wandb": {"offline": True}}, {}):
        writer.append(replace(driver, settings=driver.settings | {"tracking": tracking}))
    writer.close()
    assert "mlruns/0/ab12" in tuner_command("clean", project.run, "--yes").stdout
    assert [file.exists() for file in files] == [True, True, False, False]
    assert re.search("nothing to free.*\n.*`tuner sync`", tuner_command("clean", project.run).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-1", "format-2-command", "format-2-function", "format-2-follow-ups"])
def test_an_older_run_is_cleaned_and_still_exports(project, tuner_command, name):
    fixture_run(project, name)
    before = project.status()
    assert "Freed" in tuner_command("clean", project.run, "--yes").stdout
    assert project.status() == before
    tuner_command("best", project.run, "--export", "best")


@pytest.mark.slow
def test_runs_on_an_object_store(project, tuner_command, s3):
    location = project.write(QUEUE, storage=s3).inline().store.location
    (row,) = json.loads(tuner_command("list", s3, "--json").stdout)["runs"]
    assert (row["name"], row["score"]) == ("project", pytest.approx(0.73))
    assert tuner_command("logs", location, 2).stdout == "starting with x=0.3\n"
    assert "The same in all" in tuner_command("compare", location, location).stdout
    tuner_command("clean", location, "--yes")
    saved = {path.split("/")[1] for path in open_store(location).sizes("trials") if "checkpoint" in path}
    assert (saved, (tuner.load_best(location) / "steps").read_text()) == ({"0001"}, "3")


@pytest.mark.slow
def test_json_is_all_that_a_search_prints_even_if_it_fails(project):
    project.write(QUEUE)
    result = project.call("tune-run", "search.yaml", "--address", "inline", "--json")
    assert json.loads(result.stdout) == project.status()
    assert "starting with x=0.1" in result.stderr
    failing = ["--name", "failing", "base.fault=raise an error"]
    result = project.call("tune-run", "search.yaml", "--address", "inline", "--json", *failing, code=1)
    assert json.loads(result.stdout)["state"] == "failed"


@pytest.mark.slow
def test_a_detached_search_outlives_its_terminal_and_reports_bad_input_first(project, tuner_command):
    project.write(QUEUE, base={"sleep": 0.2}, loop={"length": "1000 epochs"})
    command = ["tune-run", "search.yaml", "--address", "inline", "--detach"]
    launcher = project.start(*command)
    assert "tuner stop runs/project" in project.finish(launcher).stdout
    driver = psutil.Process(json.loads((project.run / "lock").read_text())["pid"])
    try:
        assert os.getsid(driver.pid) not in (launcher.pid, os.getsid(0))
        assert "already running" in project.call(*command, code=2).stderr
        project.wait_for_scores(3)
        assert project.status()["seconds_left"] > 500  # 3,000 epochs of at least 0.2 s
        tuner_command("stop", project.run)
        wait_for(lambda: not is_alive(driver))
    finally:
        if is_alive(driver):
            driver.kill()
    assert "starting with x=0.1" in (project.run / "driver.log").read_text()
    assert project.status()["seconds_left"] is None
    assert [path.name for path in project.run.parent.iterdir()] == ["project"]
