import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import tuner
from tests.runners.task.searches import BACKBONE, LARGE, LAYER_BYTES, assert_winner_loads, scores_of
from tests.support import NOISY, Project, runs_of, wait_for
from tests.tasks.backbone import backbone
from tuner.api import export_best
from tuner.core.files import SharedFile
from tuner.engine.mailbox import Mailbox
from tuner.errors import DamagedFile, TaskError
from tuner.planning.messages import Claim
from tuner.record.events import FilesReleased
from tuner.record.recorder import Recorder
from tuner.storage.store import LocalStore
from tuner.training.checkpoint.tensor_files import load_state

pytestmark = pytest.mark.slow


def kept_files(run):
    return [file for trial in run.state.all_trials() for file in trial.files()]


def assert_stores_just_what_is_needed(run):
    needed = {shared.path: shared.size for file in kept_files(run) for shared in file.saved.shared}
    assert needed
    assert run.store.sizes("shared") == needed


def queue_of(project, *entries, **changes):
    search = {key: value for key, value in BACKBONE.items() if key != "space"}
    search["search"] = {"method": "queue", "verify": False}
    return project.write(search, runs=runs_of(*entries), **changes)


@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_a_backbone_is_stored_once_and_every_reader_gets_it(project, storage, request, tmp_path):
    changes = {"storage": request.getfixturevalue("s3")} if storage == "s3" else {}
    run = project.write(BACKBONE, search={"trials": 3}, keep={"checkpoints": 1}, **changes).inline()
    assert list(run.store.sizes("shared").values()) == [LAYER_BYTES] * 2
    assert len(kept_files(run)) == 6
    assert all(file.size < 50_000 for file in kept_files(run))
    assert_winner_loads(run)

    export_best(run, tmp_path / "best")
    exported = safetensors.torch.load_file(tmp_path / "best/weights.safetensors")
    assert exported["backbone.2.weight"].equal(backbone(0)[0].weight)

    later = Project(tmp_path / "later").write(BACKBONE, search={"trials": 1}, base={"backbone": 5})
    warm = tuner.load_best(later.inline(("base.source", run.store.location)))
    assert warm.backbone[1].weight.equal(backbone(0)[1].weight)


def test_a_weights_file_loads_in_its_run_with_ties_kept_and_says_what_it_lacks_elsewhere(project, tmp_path):
    run = project.write(BACKBONE, search={"trials": 1}).inline()
    file = project.run / run.weights(run.winner()).path
    held = load_state(file)["held"]["backbone"]
    assert held["0.weight"].data_ptr() == held["2.weight"].data_ptr()
    assert held["1.weight"].equal(backbone(0)[1].weight)
    with pytest.raises(TaskError, match=r"needs shared/\w+\.bin of the run that wrote it"):
        load_state(tmp_path / shutil.copy(file, tmp_path / "alone.pt"))


def test_a_small_model_keeps_files_that_stand_alone(project):
    run = project.write(NOISY, search={"trials": 1}).inline()
    assert not (project.run / "shared").exists()
    assert torch.load(run.best()["checkpoint"], weights_only=True)["held"]


@pytest.mark.parametrize("step", [0, 5])
def test_a_frozen_tensor_that_changes_is_saved(project, step):
    run = project.write(BACKBONE, search={"trials": 1}, base={"change_at": step}, objective={"use": "last"}).inline()
    task = assert_winner_loads(run)
    assert task.backbone[1].weight[7, 7] == backbone(0)[1].weight[7, 7] + 1
    assert bool(run.weights(run.winner()).saved.shared) == (step == 0)  # once it has stopped changing


def test_shared_files_go_with_the_last_file_that_needs_them(project):
    most = []

    def spy(event):
        run = tuner.open_run(project.run)
        stored = run.store.sizes("shared")
        assert all(shared.path in stored for file in kept_files(run) for shared in file.saved.shared)
        most.append(len(stored))

    run = queue_of(project, *({"backbone": seed} for seed in range(5)), keep={"best": 1}).inline(spy=spy)
    assert max(most) == 4  # the leader's and the running trial's
    assert_stores_just_what_is_needed(run)
    assert_winner_loads(run)


@pytest.mark.parametrize(("seeds", "kept"), [((0, 0, 0), 3), ((0, 1, 2), 1)])
def test_the_disk_limit_counts_shared_data_once(project, seeds, kept):
    entries = [{"backbone": seed, "lr": 1e-4 * (index + 1)} for index, seed in enumerate(seeds)]
    assert len(kept_files(queue_of(project, *entries, keep={"disk": "3 MB"}).inline())) == kept


def test_a_claimed_file_outlives_the_last_file_that_needed_it(project):
    run = queue_of(project, {"backbone": 0}, {"backbone": 1}).inline()
    loser = run.state.ranked()[-1]
    weights = run.weights(loser)
    recorder = Recorder(run.store, "project", print)
    recorder.state.claims[7] = weights.saved.shared
    recorder.write(FilesReleased(trial=loser.number, paths=[weights.path]))
    recorder.flush(now=True)
    assert run.store.size(weights.path) is None
    assert len(run.store.sizes("shared")) == 4
    recorder.state.claims.clear()
    recorder.delete_orphans()
    recorder.close()
    assert len(run.store.sizes("shared")) == 2


def test_a_claim_returns_only_once_the_driver_has_dealt_with_it():
    mailbox = Mailbox(speaks=True)
    claim = Claim(frozenset({SharedFile("a", 1)}))
    worker = threading.Thread(target=mailbox.send, args=[claim])
    worker.start()
    report = wait_for(lambda: (report := mailbox.collect(1)).messages and report)
    assert (report.messages, report.is_asking) == ([claim], False)
    worker.join(0.1)
    assert worker.is_alive()
    mailbox.collect(0)
    worker.join()


def test_writers_of_the_same_file_never_show_a_part_of_it(tmp_path):
    store = LocalStore(str(tmp_path))
    data = bytes(range(256)) * 4000

    def write_and_read(_):
        store.write_durably("shared/a.bin", memoryview(data))
        return store.read("shared/a.bin") == data

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(20)))
    assert list(store.sizes("shared")) == ["shared/a.bin"]


@pytest.mark.parametrize("kind", ["Claim", "evaluation", "checkpoint"])
def test_a_search_whose_driver_dies_resumes_exactly(project, tmp_path, kind):
    changes = {"search": {"trials": 2}, "base": {"ballast": LARGE}}
    straight = Project(tmp_path / "straight").write(BACKBONE, **changes).inline()
    assert project.write(BACKBONE, **changes).crash_inline(lambda event: event["event"] == kind)
    (project.run / "shared").mkdir(exist_ok=True)
    (project.run / "shared/0123.bin.4567.part").write_bytes(b"half")
    run = project.inline()
    assert scores_of(run) == scores_of(straight)
    assert_stores_just_what_is_needed(run)
    assert_winner_loads(run)


@pytest.mark.parametrize("damage", ["deleted", "flipped"])
def test_a_damaged_shared_file_is_named_and_written_again(project, damage):
    run = project.write(BACKBONE, search={"trials": 1}).inline()
    file = next((project.run / "shared").iterdir())
    if damage == "deleted":
        file.unlink()
    else:
        file.write_bytes(b"\1\2\3\4" + file.read_bytes()[4:])
    with pytest.raises(DamagedFile, match=file.name):
        tuner.load_best(run)
    assert_winner_loads(project.inline(("search.trials", 2)))


def test_comet_gets_the_winners_weights_in_one_file(project, tmp_path):
    comet = {"offline": True, "upload_weights": True}
    project.write(BACKBONE, search={"trials": 1}, tracking={"comet": comet}).inline()
    large = []
    for archive in project.run.glob("comet/*.zip"):
        with zipfile.ZipFile(archive) as zipped:
            large += [zipped.extract(item, tmp_path) for item in zipped.infolist() if item.file_size > LAYER_BYTES]
    (file,) = large
    assert torch.load(file, weights_only=True)["held"]["backbone"]["1.weight"].equal(backbone(0)[1].weight)


def test_two_workers_share_a_backbone_through_pauses_a_kill_and_the_safety_net(project, cluster):
    search = {"method": "auto", "trials": 5, "halving": True, "verify": True, "concurrency": 2}
    project.write(BACKBONE, search=search, base={"ballast": LARGE, "die_at": 7}, loop={"length": "4 epochs"})
    project.tune(cluster)
    run = tuner.open_run(project.run)
    assert (project.folder / ".died").exists()
    assert {trial["state"] for trial in run.status()["trials"]} <= {"completed", "pruned"}
    checks = {check["kind"]: check["outcome"] for check in run.status()["checks"]}
    assert checks["winner"] == "passed"
    assert checks.get("resume") != "failed"  # whether a trial pauses depends on the order of the results
    assert list(run.store.sizes("shared").values()) == [LAYER_BYTES] * 2
    assert_winner_loads(run)
