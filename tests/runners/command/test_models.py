"""The model that a script saves by itself is the one that earned its trial's score."""

import os

import pytest

import tuner
from tests.support import Project, runs_of
from tuner.api import export_best
from tuner.runners.command.models import watcher
from tuner.storage.mirror import FolderMirror
from tuner.storage.store import LocalStore

LOSSES = "0.5,0.2,0.6,0.4,0.7,0.9"
SEARCH = {
    "objective": {"metric": "val_loss", "mode": "min"},
    "search": {"method": "queue"},
    "runs": [{"name": "only"}],
}


def search(project, command, **changes):
    return project.write(SEARCH, command=command, **changes).inline()


def saving(habits, losses=LOSSES, folder="${trial_dir}"):
    return f"python saving.py {folder} {habits} {losses}"


def shell(project, script):
    (project.folder / "train.sh").write_text(script)
    return "sh train.sh ${trial_dir}"


def result(run):
    """The winner's score, and the losses that its model's files hold."""
    files = [file for file in tuner.load_best(run).iterdir() if file.name == "net" or file.suffix == ".pt"]
    return run.best()["score"], [float(file.read_text()) for file in files]


@pytest.mark.parametrize(
    ("habits", "score"),
    [
        ("every", 0.2),
        ("every+before", 0.2),
        ("every+large", 0.2),
        ("every+before+large+renamed", 0.2),
        ("every+numbered", 0.2),
        ("every+untrained+timed", 0.2),
        ("every+logged+timed", 0.2),
        ("improved", 0.2),
        ("improved+before+end", 0.2),
        ("third", 0.6),
        ("third+before", 0.6),
        ("end", 0.9),
    ],
)
@pytest.mark.slow
def test_the_result_is_the_best_score_that_has_files(project, habits, score):
    run = search(project, saving(habits))
    assert result(run) == (score, [score])
    assert run.best()["scores"] == [0.5, 0.2, 0.6, 0.4, 0.7, 0.9]


def epochs(project, in_epoch, end=""):
    """A script that runs `in_epoch` after every score, and then `end`. Its best loss is 0.2, and its last 0.9."""
    (project.folder / "train.py").write_text(
        "def save(name, loss):\n"
        "    with open(name, 'w') as file:\n"
        "        file.write(str(loss))\n"
        f"for epoch, loss in enumerate([{LOSSES}]):\n"
        "    print(f'epoch {epoch} val_loss={loss}')\n"
        f"    {in_epoch}\n"
        f"{end}\n"
    )
    return "python train.py"


@pytest.mark.parametrize(
    ("in_epoch", "end", "score", "files"),
    [
        ("save('w.txt', loss)", "", 0.2, {"w.txt": "0.2"}),
        ("save('weights.csv', loss)", "", 0.2, {"weights.csv": "0.2"}),
        ("pass", "print('Restoring the best weights'); save('net', 0.2)", 0.2, {"net": "0.2"}),
        ("pass", "print('final val_loss=0.2'); save('net', 0.2)", 0.2, {"net": "0.2"}),
        ("pass", "print('final best val_loss=0.2'); save('net', 0.9)", 0.9, {"net": "0.9"}),
        ("epoch or save('valid.pkl', 0)", "", 0.2, {"valid.pkl": "0"}),
        ("pass", "save('test_probs.npy', 0)", 0.2, {"test_probs.npy": "0"}),
        ("epoch < 2 and save('best.pt', loss); epoch % 2 or save('last.pt', loss)", "", 0.2, {"best.pt": "0.2"}),
    ],
)
def test_the_export_holds_what_earned_the_score(project, in_epoch, end, score, files):
    run = search(project, epochs(project, in_epoch, end))
    assert run.best()["score"] == score
    assert {file.name: file.read_text() for file in tuner.load_best(run).iterdir()} == files


TORCH_SCRIPT = """
import copy, sys, time, torch

def train(habit):
    net = torch.nn.Linear(1, 1)
    for loss in (0.5, 0.4, 0.2, 0.6, 0.9):
        time.sleep(0.05)
        net.bias.data.fill_(loss)
        if habit == "copies the model":
            net.eval()
        print(f"val_loss={loss}")
        if loss == 0.2:
            best, kept, aliased = copy.deepcopy(net), copy.deepcopy(net.state_dict()), net.state_dict()
    if habit != "copies the model":
        net.load_state_dict(aliased if habit == "forgets to copy" else kept)
    torch.save({"net": (best if habit == "copies the model" else net).state_dict()}, "net")

train(sys.argv[1])
"""


@pytest.mark.slow
def test_weights_that_are_restored_in_silence_have_their_own_score(project):
    (project.folder / "train.py").write_text(TORCH_SCRIPT)
    runs = runs_of(*({"habit": habit} for habit in ("restores", "copies the model", "forgets to copy")))
    run = search(project, "python train.py ${habit}", runs=runs)
    assert [trial["score"] for trial in run.status()["trials"]] == [0.2, 0.2, 0.9]


def test_a_disk_without_leases_has_each_save_copied(project, monkeypatch):
    monkeypatch.setattr(watcher, "take_lease", lambda _: None)
    assert result(search(project, saving("every+large"))) == (0.2, [0.2])


def test_a_model_at_a_relative_path_is_kept_without_the_download(project):
    run = search(project, saving("every+download", folder="."))
    assert result(run) == (0.2, [0.2])
    assert sorted(os.listdir(tuner.load_best(run))) == ["args.json", "net", "notes"]


def test_a_project_under_a_cache_folder_has_its_model(tmp_path):
    run = search(Project(tmp_path / ".cache/project"), saving("every", folder="."))
    assert result(run) == (0.2, [0.2])


@pytest.mark.parametrize(("use", "score"), [("last", 0.9), ({"mean_of_last": 2}, 0.8)])
def test_a_score_from_the_end_goes_with_the_last_files(project, use, score):
    assert result(search(project, saving("every"), objective={"use": use})) == (pytest.approx(score), [0.9])


@pytest.mark.parametrize(
    ("body", "scores"),
    [
        ('sleep 0.2; echo val_loss=$x; echo $x > "$1/net"', [0.2]),
        ('echo $x > "$1/net"; echo val_loss=$x', [0.5, 0.2, 0.6, 0.9]),  # too fast for each save to be caught
        ('echo val_loss=$x; case $x in 0.5|0.2) echo $x > "$1/net";; esac', [0.2]),
    ],
)
def test_a_script_in_another_language_has_the_model_of_its_score(project, body, scores):
    score, models = result(search(project, shell(project, f"for x in 0.5 0.2 0.6 0.9; do {body}; done")))
    assert score in scores
    assert models == [score]


@pytest.mark.slow
def test_a_stop_waits_for_the_save(project):
    plateau = {"ewma_delta": 0.1, "step_delta": 0.1, "patience": 1}
    run = search(project, saving("improved+slowly+timed", "0.5,0.49,0.48,0.47"), plateau=plateau)
    assert run.best()["state"] == "plateaued"
    assert result(run) == (0.49, [0.49, 0.49])


def test_a_crash_after_the_last_score_fails_the_trial(project):
    run = search(project, saving("end+crash"), loop={"length": "6 epochs"})
    assert run.status()["trials"][0]["state"] == "failed"


def test_a_script_that_exits_with_0_on_a_sigterm_from_outside_trains_again(project, monkeypatch):
    monkeypatch.setenv("MARK", str(project.folder.parent / "mark"))
    assert len(search(project, saving("every+graceful")).best()["scores"]) == 6


def test_a_second_attempt_has_its_own_scores(project):
    mark = project.folder.parent / "mark"
    script = f"""
        if [ -e {mark} ]; then losses="0.5 0.4"; else losses="0.5 0.1"; fi
        for x in $losses; do echo val_loss=$x; done
        echo $x > "$1/net"
        [ -e {mark} ] || {{ touch {mark}; kill -9 $$; }}
    """
    run = search(project, shell(project, script))
    assert run.best()["scores"] == [0.5, 0.4]
    assert result(run) == (0.4, [0.4])


def test_a_script_that_resumes_by_itself_keeps_its_new_scores(project):
    mark = project.folder.parent / "mark"
    script = f"""
        [ -e {mark} ] || {{ touch {mark}; echo epoch=1 val_loss=0.5; echo epoch=2 val_loss=0.4; kill -9 $$; }}
        echo epoch=3 val_loss=0.1; echo 0.1 > "$1/net"
    """
    run = search(project, shell(project, script))
    assert run.best()["scores"] == [0.5, 0.4, 0.1]
    assert result(run) == (0.1, [0.1])


@pytest.mark.slow
def test_a_trial_that_is_pruned_before_its_only_save_does_not_win(project):
    runs = runs_of({"losses": "0.5,0.1,0.6,0.7"}, {"losses": "0.6,0.3,0.2,0.2"})
    command = saving("end+timed", "${losses}")
    run = search(project, command, runs=runs, search={"budget": "6 epochs"})
    assert [trial["state"] for trial in run.status()["trials"]] == ["completed", "pruned"]
    assert result(run) == (0.7, [0.7])


def test_links_survive_and_pipes_do_no_harm(project):
    script = 'cd "$1"; mkdir 1 2; echo 2 > 2/net; ln -s 2 best; ln -s "$1/2/net" net; mkfifo pipe; echo val_loss=2'
    export_best(search(project, shell(project, script)), project.folder / "best")
    assert os.readlink(project.folder / "best/best") == "2"
    assert os.readlink(project.folder / "best/net") == "2/net"
    assert (project.folder / "best/net").read_text() == "2\n"


def test_a_full_disk_stops_the_search_and_fails_no_trial(project):
    status = search(project, shell(project, "cp train.sh /dev/full")).status()
    assert (status["state"], status["trials"][0]["state"]) == ("failed", "paused")


@pytest.mark.parametrize(
    ("returned", "use", "score", "model"),
    [(None, "best", 0.4, 0.4), (0.9, "best", 0.9, 0.9), (0.5, "best", 0.5, 0.5), (0.1, "last", 0.1, 0.4)],
)
def test_a_function_has_the_checkpoint_of_its_score(project, returned, use, score, model):
    (project.folder / "sparse.py").write_text(
        "import pathlib, tempfile, tuner\n"
        "def train(config):\n"
        "    for loss in (0.5, 0.2, 0.4, 0.9, 0.8):\n"
        "        with tempfile.TemporaryDirectory() as folder:\n"
        "            pathlib.Path(folder, 'net').write_text(str(loss))\n"
        "            tuner.report({'val_loss': loss}, checkpoint=None if loss == 0.2 else folder)\n"
        f"    return {returned}\n"
    )
    run = project.write(SEARCH, task="sparse.py:train", objective={"use": use}).inline()
    assert result(run) == (score, [model])
    assert run.state.result(run.winner()).score == model


def test_a_script_that_saves_no_model_is_told_so(project, capfd):
    assert search(project, saving("never")).best()["score"] == 0.2
    assert "saved no model" in "".join(capfd.readouterr())


def test_a_command_tells_the_planner_what_a_pause_costs(project):
    events = []
    project.write(SEARCH, command=saving("every")).inline(spy=lambda event: events.append(event["event"]))
    assert events.count("SetUp") == 1


def test_a_mirrored_folder_keeps_its_links_and_drops_what_was_deleted(tmp_path):
    store = LocalStore(str(tmp_path / "run"))
    for name in ("old", "new"):
        store.write(f"files/{name}", name.encode())
    mirror = FolderMirror(store, "files", tmp_path / "first")
    mirror.download()
    (tmp_path / "first/old").unlink()
    (tmp_path / "first/last").symlink_to(tmp_path / "first/new")
    mirror.upload(follows_links=False)

    FolderMirror(store, "files", tmp_path / "second").download()
    assert os.readlink(tmp_path / "second/last") == "new"
    assert not (tmp_path / "second/old").exists()
