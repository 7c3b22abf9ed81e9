"""Commands under the real planner and record, in this process."""

import json
import shlex
import sys

import psutil
import pytest
import yaml

import tuner
from tests.support import ROOT, runs_of
from tuner.api import export_best
from tuner.spec.files.writer import as_yaml
from tuner.views.terminal.leaderboard import winner_lines

COMMAND = {
    "command": "python printing.py --out ${trial_dir} ${args}",
    "objective": {"metric": "val_loss", "mode": "min"},
    "search": {"method": "queue"},
    "runs": runs_of({"x": 1}),
}


def files_of(project, number=0):
    return project.run / "trials" / f"{number:04d}" / "files"


def seen_by(project, number=0):
    return json.loads((files_of(project, number) / "seen.json").read_text())


def only_trial(project, command, **changes):
    changes.setdefault("runs", COMMAND["runs"] if "${args" in str(command) else [{"name": "only"}])
    (trial,) = project.write(COMMAND, command=command, **changes).inline().status()["trials"]
    return trial


def failure_of(project, command, **changes):
    project.write(COMMAND, command=command, runs=runs_of(*({"x": x} for x in range(3))), **changes)
    with pytest.raises(tuner.SearchFailed) as caught:
        tuner.run(project.file, address="inline")
    assert len(project.status()["trials"]) == 1
    return str(caught.value)


@pytest.mark.slow
def test_a_script_is_tuned_and_its_winner_is_repeated_without_torch(project):
    project.write(COMMAND, runs=runs_of({"x": 2}, {"x": 0.5}), resources={"cpu": 2, "gpu": 0})
    search = "import sys, tuner; tuner.run('search.yaml', address='inline'); assert 'torch' not in sys.modules"
    output = project.call(sys.executable, "-c", search).stdout
    best = project.json("best", project.run)
    assert best["scores"] == [1.5, 1, 0.5 + 1 / 3]
    assert seen_by(project, 1).items() >= {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}.items()

    assert shlex.join(best["command"]) in output
    assert tuner.open_run(project.run).best() == best
    model = files_of(project, 1) / "model"
    model.write_text("the winner's own")
    assert f"val_loss={best['score']}" in project.call(*best["command"]).stdout
    assert model.read_text() == "the winner's own"


def test_what_a_script_has_saved_in_its_folder_is_its_model(project):
    run = project.write(COMMAND, runs=runs_of({"x": 2}, {"x": 0.5})).inline()
    (files_of(project, 1) / "wandb").mkdir()
    (files_of(project, 1) / "wandb" / "debug.log").touch()
    assert any("--export" in line for line in winner_lines(run))
    exported = export_best(run, project.folder / "best")
    assert [file.name for file in exported] == ["config.yaml", "model", "seen.json"]
    assert (project.folder / "best" / "model").read_text() == "0.5"
    assert (tuner.load_best(run, trial=0) / "model").read_text() == "2.0"


def test_a_script_that_saves_nothing_is_told_where_to_save(project):
    run = project.write(COMMAND, command="python printing.py ${args}").inline()
    assert not any("--export" in line for line in winner_lines(run))
    with pytest.raises(tuner.SearchFailed, match=r"save its model in \$\{trial_dir\}"):
        export_best(run, project.folder / "best")


@pytest.mark.slow
def test_check_shows_the_command_that_runs(project):
    text = "two words; $(touch hacked) '\" * ${x"
    script = "import json, sys; json.dump(sys.orig_argv, open('argv', 'w')); print('val_loss=1')"
    command = ["python", "-c", script, "${args}", "${text}", "${trial_dir}", "${envvar:TUNER_SEED}", "${config_file}"]
    project.write(COMMAND, command=command, base={"text": "", "kept": {"a": 1}}, runs=runs_of({"text": text})).inline()
    received = json.loads((project.run / "trials/0000/work/argv").read_text())
    assert received[3:5] == [f"--text={text}", text]
    assert project.json("check", "search.yaml")["runs"][0]["command"] == received
    assert shlex.split(project.call("tuner", "check", "search.yaml").stdout.splitlines()[-1]) == received
    with open(received[-1]) as config:
        assert yaml.safe_load(config) == {"text": text, "kept": {"a": 1}}


def test_a_variables_value_reaches_the_command_and_is_never_shown(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    script = "import sys; print('val_loss:', len(sys.argv[1]))"
    assert only_trial(project, ["python", "-c", script, "a ${envvar:TOKEN}"])["score"] == 9
    assert """'a '"$TOKEN"\n""" in project.call("tuner", "best", project.run).stdout
    assert not any(b"hunter2" in file.read_bytes() for file in project.run.rglob("*") if file.is_file())


@pytest.mark.slow
def test_pruning_ends_the_whole_tree_at_once(project):
    command = COMMAND["command"] + " --child --hang-above 5"
    search = {"method": "queue", "halving": {"first": "1 epoch", "factor": 2}}
    run = project.write(COMMAND, command=command, runs=runs_of({"x": 1}, {"x": 9}), search=search).inline()
    assert [(trial["state"], len(trial["scores"])) for trial in run.status()["trials"]] == [
        ("completed", 3),
        ("pruned", 1),
    ]
    assert not any(map(psutil.pid_exists, seen_by(project, 0)["pids"] + seen_by(project, 1)["pids"]))


def test_the_plateau_rule_stops_a_command_that_never_ends(project):
    trial = only_trial(project, ["yes", "val_loss=0.5"], plateau=True)
    assert trial["state"] == "plateaued"


def test_a_script_that_reaches_the_length_still_saves_and_one_that_passes_it_is_stopped(project):
    runs = runs_of({"epochs": 3}, {"epochs": 10**9})
    trials = project.write(COMMAND, runs=runs, loop={"length": "3 epochs"}).inline().status()["trials"]
    assert [(trial["state"], len(trial["scores"])) for trial in trials] == [("completed", 3)] * 2
    assert (files_of(project) / "model").exists()


def test_a_silent_command_fails_at_its_time_limit(project):
    trial = only_trial(project, "sleep 300", search={"trial_timeout": "0.2 s"})
    assert (trial["state"], "time limit" in trial["reason"]) == ("failed", True)


def test_nan_diverges(project):
    assert only_trial(project, "echo val_loss=nan", search={"retries": 0})["state"] == "diverged"


def test_a_pattern_reads_any_wording(project):
    assert only_trial(project, "echo the loss is 0.25.", objective={"pattern": r"loss is (\S+)"})["score"] == 0.25


@pytest.mark.parametrize(
    "output",
    [
        "val_loss=2 size=5; val_loss=1 size=6; val_loss=3 size=7",
        "size=5; val_loss=2; size=6; val_loss=1; size=7; val_loss=3",
        "val_loss=2; size=5; val_loss=1; size=6; val_loss=3; size=7",
        "size=6; val_loss=2; val_loss=1; val_loss=3",
        "val_loss=2; val_loss=1; val_loss=3; size=6",
    ],
)
def test_a_conditions_metric_can_be_on_any_line(project, output):
    command = ["echo", output.replace("; ", "\n")]
    run = project.write(COMMAND, command=command, runs=[{}], objective={"subject_to": ["5.5 < size < 6.5"]}).inline()
    assert run.best()["scores"] == [2, 1, 3]


def test_a_first_trial_without_a_score_stops_the_search_and_shows_what_it_printed(project):
    message = failure_of(project, ["printf", r"loading\nval/loss=0.5 acc: 3\n"])
    assert "loading\nval/loss=0.5 acc: 3" in message
    assert "It gave val/loss, acc. Did you mean 'val/loss'?" in message


@pytest.mark.parametrize("score", ["1,250", "1,2,3"])
def test_a_score_with_a_comma_that_may_be_decimal_stops_the_search(project, score):
    assert f"The score {score} has a comma" in failure_of(project, ["echo", f"step 1,000 val_loss={score}", "${x}"])


def test_a_program_that_cannot_start_stops_the_search(project):
    message = failure_of(project, "./printing.py ${args}")
    assert "cannot start './printing.py': Permission denied. Make it executable" in message


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("print('val_loss=1'); {}['key']", "exit code 1: KeyError: 'key'"),
        ("import atexit; atexit.register(print, 'bye', file=sys.stderr); 1 / 0", "exit code 1: ZeroDivisionError"),
        ("print('no data'); sys.exit(3)", "exit code 3: no data"),
        ("bytearray(10**18)", "out of memory: exit code 1: MemoryError"),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')", "out of memory: exit code 1: Runtime"),
        ("import os; os.kill(os.getpid(), 11)", "it was ended by signal 11"),
    ],
)
def test_a_failure_has_its_cause_and_the_end_of_the_output(project, script, reason):
    trial = only_trial(project, ["python", "-c", f"import sys; print('started'); {script}"])
    assert (trial["state"], trial["score"]) == ("failed", None)
    assert trial["reason"].startswith(reason)
    assert "started" in trial["traceback"]


def test_a_command_that_a_signal_ends_starts_again_in_an_empty_folder(project):
    script = 'test -z "$(ls $0)" && touch $0/old && echo val_loss=2; test -e $1 || { touch $1; kill $$; }'
    trial = only_trial(
        project, ["sh", "-c", f"{script}; echo val_loss=1", "${trial_dir}", str(project.folder / "once")]
    )
    assert (trial["state"], trial["scores"]) == ("completed", [2, 1])
    assert len(list(project.run.glob("trials/0000/*/old"))) == 2


@pytest.mark.slow
def test_a_script_that_reports_checkpoints_is_paused_and_resumed(project):
    command = "python reporting.py ${args_json} ${trial_dir}"
    space = {"allocate|x": {"uniform": [0, 1]}}
    runs = runs_of({"x": 0.1}, {"x": 0.2}, *({"x": 0.5 + step / 20} for step in range(6)))
    search = {"method": "auto", "trials": 8}
    project.write(COMMAND, command=command, space=space, runs=runs, search=search, plateau=False)
    pauses = []
    run = project.inline(spy=lambda event: event.get("state") == "paused" and pauses.append(event["trial"]))
    second = run.status()["trials"][1]
    assert 1 in pauses
    assert len(second["scores"]) > 1
    assert second["scores"] == [0.2 + 1 / epoch for epoch in range(1, len(second["scores"]) + 1)]
    epochs = (project.run / "trials/0001/work/.epochs").read_text().splitlines()  # it appends to this after a pause
    assert [json.loads(line)[1] for line in epochs] == list(range(1, len(second["scores"]) + 1))
    assert (files_of(project, 7) / "unwound").read_text() == "[]"
    with open(run.best()["checkpoint"]) as checkpoint:
        assert checkpoint.read() == "9"


def test_only_the_first_rank_reports(project):
    script = "import os, tuner; tuner.get_checkpoint(); tuner.report({'val_loss': int(os.environ['RANK']) + 1})"
    trial = only_trial(project, ["sh", "-c", 'RANK=1 python -c "$0"; RANK=0 python -c "$0"', script])
    assert trial["scores"] == [1]


@pytest.mark.slow
def test_a_wandb_sweep_runs_as_it_is(project):
    (project.folder / "train.py").write_text(
        "import wandb\n"
        "with wandb.init(config={'lr': 9, 'kept': 100}) as run:\n"
        "    config = run.config\n"
        "    score = config.lr + config.adam['eps'] + config['a.b'] + config.kept\n"
        "    run.log({'val': {'score': score}})\n"
        "    print('score', score)\n"
    )
    parameters = {"lr": {"values": [1e-05, 2]}, "adam": {"parameters": {"eps": {"value": 10}}}, "a.b": {"value": 20}}
    sweep = {"program": "train.py", "method": "grid", "metric": {"name": "val.score"}, "parameters": parameters}
    project.file.write_text(as_yaml(sweep | {"command": ["${env}", "python", "${program}"]}))
    assert [trial["scores"] for trial in project.inline().status()["trials"]] == [[pytest.approx(130.00001)], [132]]
    command = project.json("best", project.run)["command"]
    assert "WANDB_MODE=offline" in command
    assert "score 130.00001" in project.call(*command).stdout
    assert "lr=1e-05 adam.eps=10 a.b=20\n" in project.call("tuner", "status", project.run).stdout


@pytest.mark.slow
def test_the_hydra_example_gets_its_overrides(project):
    project.file = ROOT / "search_spaces/hydra_app/search.yaml"
    changes = {"name": "project", "storage": str(project.run.parent), "search.trials": 2, "space.allocate|epochs": 2}
    for trial in project.inline(*changes.items()).status()["trials"]:
        composed = yaml.safe_load((files_of(project, trial["number"]) / ".hydra/config.yaml").read_text())
        assert composed["optimizer"]["solver"] == trial["params"]["optimizer"]
        assert composed["optimizer"]["learning_rate_init"] == trial["params"]["optimizer.learning_rate_init"]
        assert len(trial["scores"]) == 2
