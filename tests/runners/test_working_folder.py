"""Each trial of a command runs in a folder of its own, and the record shows what it was given."""

import json
import os
import subprocess

import pytest
import yaml

import tuner
from tests.support import runs_of
from tuner.api import export_best
from tuner.cli import steer
from tuner.runners.working_folder.image import MAX_NEIGHBOURS
from tuner.views.results import open_run

SEARCH = {
    "command": "sh train.sh ${x}",
    "objective": {"metric": "loss", "mode": "min"},
    "search": {"method": "queue"},
    "runs": runs_of({"x": 2}, {"x": 1}),
}


def write(project, files):
    for name, text in files.items():
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name).write_text(text)


def write_large(file):
    file.parent.mkdir(exist_ok=True)
    with file.open("w") as stream:
        stream.write("7\n")
        stream.truncate(200_000_000)


def search(project, script, **changes):
    write(project, {"train.sh": f"set -e\n{script}\n"})
    return project.write(SEARCH, **changes).inline()


def scores(run):
    return [trial["score"] for trial in run.status()["trials"]]


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_text().strip() for file in folder.rglob("*") if file.is_file()}


def test_what_a_trial_writes_is_its_own_and_is_exported(project):
    mine = {"best": "mine", "out/log": "mine", "gone": "mine", "../results/all": "mine"}
    write(project, mine)
    (project.folder / "latest").symlink_to(project.folder / "out")
    script = "test -z $(ls runs); touch runs/new; rm gone; echo $1 > best; echo $1 >> latest/log"
    run = search(project, f"{script}; echo $1 > ../results/all; ln -s $PWD/best last; echo loss=$1")
    assert scores(run) == [2, 1]
    assert {name: (project.folder / name).read_text() for name in mine} == mine
    kept = {"best": "1", "last": "1", "out/log": "mine1", "runs/new": "", "_parent/results/all": "1"}
    assert files_in(project.run / "trials/0001/work") == kept
    assert files_in(tuner.load_best(run)) == kept
    assert not os.path.exists(run.state.drivers[0].scratch)


@pytest.mark.slow
def test_on_an_object_store_the_files_are_kept_and_the_winner_is_repeated(project, s3):
    run = search(project, "cp $1 model; echo loss=1", command="sh train.sh ${args_json_file}", storage=s3)
    assert files_in(tuner.load_best(run, trial=1)) == {"model": '{"x": 1}'}
    subprocess.run(open_run(run).best()["command"], check=True)
    assert (project.folder / "model").read_text() == '{"x": 2}'


def test_relative_paths_read_what_they_did_and_large_data_is_not_copied(project, monkeypatch):
    monkeypatch.setattr("tuner.runners.working_folder.image.MAX_NEIGHBOURS", 100_000)  # pytest crowds `../..`
    write(project, {".env": "1", ".gitignore": "local", "local/a": "2", "../near/b": "3", "../../far": "4"})
    write(project, {"bin/tool": "#!/bin/sh\necho 5", "data/part/small": "6"})
    (project.folder / "bin/tool").chmod(0o755)
    (project.folder / "linked").symlink_to("../near")
    write_large(project.folder / "data/large")
    read = "$(cat .env local/a linked/b $up/near/b $up/$up/far)$(bin/tool)$(cat data/part/small)$(head -n1 data/large)"
    is_shared = f"test data/large -ef {project.folder}/data/large"
    assert scores(search(project, f"up=..; {is_shared}; echo $1 > data/cache; echo loss={read}")) == [12334567] * 2
    assert not (project.folder / "data/cache").exists()


@pytest.mark.slow
def test_a_large_file_that_a_trial_saves_over_is_protected(project):
    write_large(project.folder / "models/best")
    run = search(project, "before=$(head -n1 models/best); echo $1 > models/best; echo loss=$before$(cat models/best)")
    assert scores(run) == [72, 71]
    assert (project.folder / "models/best").stat().st_size == 200_000_000
    assert (tuner.load_best(run) / "models/best").read_text() == "1\n"


def test_what_every_trial_downloads_is_stored_once(project):
    search(project, "truncate -s 11000000 download model; echo $1 >> model; echo loss=$1")
    first, second = project.run.glob("trials/*/work")
    assert [(first / name).samefile(second / name) for name in ("download", "model")] == [True, False]


@pytest.mark.parametrize("is_installed", [False, True])
def test_an_edit_during_a_search_does_not_reach_later_trials(project, monkeypatch, is_installed):
    script = "import sys, scale; print('loss:', scale.SCALE * int(sys.argv[1]) + int(open('.offset').read()))"
    write(project, {"train.py": script, "src/scale.py": "SCALE = 1", ".offset": "0"})
    if is_installed:
        origin = json.dumps({"url": project.folder.as_uri(), "dir_info": {"editable": True}})
        write(project, {"../site/scale-1.dist-info/direct_url.json": origin})
        monkeypatch.syspath_prepend(project.folder.parent / "site")
    else:
        monkeypatch.setenv("PYTHONPATH", str(project.folder / "src"))
    project.write(SEARCH, command=["python", str(project.folder / "train.py"), "${x}"])
    edits = {"train.py": "print('loss: 0')", "src/scale.py": "SCALE = 10", ".offset": "5"}
    assert scores(project.inline(spy=lambda _: write(project, edits))) == [2, 1]


def test_a_script_above_the_search_file_is_frozen_with_its_modules_and_watched(project, capsys):
    write(project, {"../train.py": "import model; print('loss:', model.SIZE)", "../model.py": "SIZE = 1"})
    project.write(SEARCH, command="python ../train.py ${x}")
    edits = {"../model.py": "SIZE = 22", "../train.py": ""}
    assert scores(project.inline(spy=lambda _: write(project, edits))) == [1, 1]
    project.inline()
    assert "code has changed" in capsys.readouterr().err


@pytest.mark.parametrize("action", ["echo > $data/new", "echo >> $data/0", "rm $data/0"])
def test_a_write_to_a_folder_that_is_too_large_to_protect_stops_the_search(project, monkeypatch, action):
    monkeypatch.setattr("tuner.runners.working_folder.image.MAX_FILES", 100)
    write(project, {f"images/train/{number}": "" for number in range(101)})
    run = search(project, f"data=images/train; {action}; echo loss=$1")
    assert (run.phase, scores(run)) == ("failed", [None])
    assert str(project.folder / "images/train") in run.status()["reason"]


def test_a_write_to_a_neighbour_in_a_crowded_folder_stops_the_search(project):
    write(project, {f"../other{number}": "" for number in range(MAX_NEIGHBOURS + 1)})
    the_users_own_edit = f"echo >> {project.folder.parent}/other1"
    run = search(project, f"up=..; {the_users_own_edit}; [ $1 = 2 ] || echo >> $up/other7; echo loss=1")
    assert (run.phase, scores(run)) == ("failed", [1, None])
    assert str(project.folder.parent / "other7") in run.status()["reason"]


@pytest.mark.slow
def test_the_users_other_work_and_pythons_caches_stop_no_search(project):
    write(project, {"../library/shared.py": "", "../notes": ""})
    write_large(project.folder / "logs/large")
    elsewhere = f"echo >> {project.folder}/logs/large; echo >> {project.folder.parent}/notes"
    script = f"up=..; {elsewhere}; env -u PYTHONDONTWRITEBYTECODE PYTHONPATH=$up/library python -c 'import shared'"
    assert scores(search(project, f"{script}; echo loss=$1")) == [2, 1]
    assert (project.folder / "../library/__pycache__").exists()


@pytest.mark.parametrize(
    ("name", "is_an_edit"),
    [("lib/fit.R", True), ("conf/model.yaml", True), ("own.toml", True), ("out.json", False), ("logs/a.yaml", False)],
)
def test_an_edit_between_two_runs_gets_a_warning_and_a_result_does_not(project, capsys, name, is_an_edit):
    write(project, {name: "before"})
    search(project, "echo loss=$1", command="sh train.sh ${x} --config own.toml --out out.json")
    write(project, {name: "after"})
    project.inline()
    assert ("code has changed" in capsys.readouterr().err) == is_an_edit


def test_the_repeat_command_has_the_trials_seed_and_fold_and_an_empty_folder(project, tmp_path):
    script = 'test -z "$(ls $2)"; touch $2/model; echo loss=-$TUNER_REPEAT.$TUNER_SEED'
    run = search(project, script, command="sh train.sh ${x} ${trial_dir}", repeats={"seeds": 2})
    for _ in range(2):
        best = open_run(run).best()
        output = subprocess.run(best["command"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        assert output == f"loss=-1.{best['repeats'][1]['seed']}\n"


def test_the_tables_and_the_export_leave_out_a_branch_that_the_script_was_not_told_of(project):
    branches = [{"allocate|kind": "adam"}, {"allocate|kind": "sgd", "allocate|momentum": [0.5]}]
    changes = {"base": {"kind": "adam", "momentum": 0.9}, "space": {"nested|optimizer": {"choice": branches}}}
    changes |= {"runs": [{"name": "baseline"}], "search": {"method": "grid"}, "command": "sh train.sh ${args}"}
    run = search(project, 'echo "$@" > given; echo loss=$#', **changes)
    export_best(run, project.folder / "best")
    assert (project.folder / "best/given").read_text() == "--kind=adam\n"
    assert yaml.safe_load((project.folder / "best/config.yaml").read_text()) == {"kind": "adam"}
    assert open_run(run).trials()["momentum"].dropna().tolist() == [0.5]


def test_a_key_that_the_space_gains_is_not_shown_for_the_trials_that_never_had_it(project):
    changes = {"command": "sh train.sh ${args}", "base": {"x": 0}}
    search(project, "echo loss=$#", **changes)
    changes |= {"base": {"x": 0, "y": 5}, "space": {"allocate|y": [6]}, "search": {"method": "grid"}}
    run = search(project, "echo loss=$#", **changes)
    assert open_run(run).trials().query("score == 1")["y"].isna().tolist() == [True, True]


def test_an_added_trial_with_a_key_that_the_command_lacks_is_refused(project, capsys):
    run = search(project, "echo loss=$1", command="sh train.sh ${x} --epochs 3", base={"x": 0, "epochs": 3})
    steer.add(open_run(run), ["x=3", "epochs=5"])
    assert scores(project.inline()) == [2, 1]
    assert "does not pass epochs" in capsys.readouterr().out


def test_a_script_that_could_read_wandbs_config_and_does_not_stops_the_search(project):
    run = search(project, "echo loss=1 # wandb is off", command="sh train.sh")
    assert (run.phase, scores(run)) == ("failed", [None])
    assert "never given x" in run.status()["reason"]


def test_stty_finds_the_terminal_and_the_input_is_empty(project):
    assert scores(search(project, "test ! -t 0; cat; echo loss=$(stty size | cut -d' ' -f2)")) == [240, 240]
