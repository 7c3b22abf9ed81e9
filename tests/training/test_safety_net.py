"""The search notices state that a checkpoint loses, and raises no false alarm."""

import errno
import os
import tempfile

import pytest

import tuner
from tests.support import NOISY, merged, outcomes
from tuner.views.report.render import render_report

AUTO = merged(NOISY, {"search": {"method": "auto", "trials": 6, "halving": True, "verify": True}})


def write(project, task, **changes):
    return project.write(AUTO, task=f"unsaved.py:{task}", **changes)


def results(run):
    return {check["kind"]: check["outcome"] for check in run.status()["checks"]}


@pytest.fixture
def without_winner_check(monkeypatch):
    """Saves the seconds that a fresh process takes."""
    monkeypatch.setattr("tuner.planning.safety_net.SafetyNet.owes_winner_check", lambda *_: False)


@pytest.mark.parametrize(
    ("task", "attribute"),
    [
        ("WarmUp", "self.ramp"),
        ("Closure", "self.scale.factor"),
    ],
)
@pytest.mark.slow
def test_lost_state_is_named_and_no_trial_resumes_without_it(project, without_winner_check, task, attribute):
    pauses = []
    run = write(project, task).inline(spy=lambda event: event["event"] == "checkpoint" and pauses.append(event))
    [check] = run.status()["checks"]
    assert (check["kind"], check["outcome"], check["attributes"]) == ("resume", "failed", [attribute])
    assert len(pauses) == 1

    trials = run.status()["trials"]
    runs = [{"allocate|lr": trial["params"]["lr"]} for trial in trials]
    queue = {"method": "queue", "halving": False}
    unpaused = write(project, task, runs=runs, search=queue, name="unpaused").inline().status()["trials"]
    for trial, whole in zip(trials, unpaused, strict=True):
        assert trial["scores"] == whole["scores"][: len(trial["scores"])]


@pytest.mark.parametrize("task", ["Bookkeeping", "RandomEvaluation", "Rounding", "UnseededAugmentation"])
@pytest.mark.slow
def test_there_is_no_false_alarm(project, task):
    run = write(project, task).inline()
    assert results(run) == {"resume": "passed", "winner": "passed"}
    assert run.best()["warnings"] == []


@pytest.mark.slow
def test_the_checks_cost_two_setups_and_change_no_result_or_file(project):
    def search(name, verify):
        run = write(project, "Bookkeeping", name=name, search={"verify": verify}).inline()
        files = {file.parts[-3]: file.read_text() for file in project.folder.glob(f"runs/{name}/**/evaluations.txt")}
        setups = len(project.notes("setups"))
        (project.folder / ".setups").unlink()
        return outcomes(run.status()), files, setups, results(run)

    *unchecked, setups, checks = search("off", False)
    assert checks == {}
    assert search("on", True) == (*unchecked, setups + 2, {"resume": "passed", "winner": "passed"})


@pytest.mark.parametrize(("task", "attribute"), [("WarmUp", "self.ramp"), ("OpensOnce", "self.lock")])
@pytest.mark.slow
def test_a_resume_that_lacks_something_trains_from_the_start(project, without_winner_check, task, attribute):
    search = {"method": "random", "trials": 1, "halving": False}
    write(project, task, search=search, loop={"checkpoint_every": "4 steps"})
    assert project.crash_inline(lambda event: event["event"] == "checkpoint")
    run = project.inline()
    assert [step["step"] for step in project.notes("steps")][-24:] == list(range(24))
    [warning] = run.best()["warnings"]
    assert attribute in warning


@pytest.mark.slow
def test_a_fixed_task_is_checked_anew(project, without_winner_check):
    assert write(project, "WarmUp").inline().warnings
    file = project.folder / "unsaved.py"
    file.write_text(
        file.read_text().replace("(2 - 0.5**step for step in itertools.count())", "1").replace("next(", "(")
    )
    run = project.inline(("search.trials", 12))
    assert [check["outcome"] for check in run.status()["checks"]] == ["failed", "passed"]


@pytest.mark.parametrize("task", ["NoDataWhenLoading", "DiesInTheCheck"])
@pytest.mark.slow
def test_a_winner_that_cannot_be_checked_raises_no_alarm(project, task):
    run = write(project, task, search={"trials": 1}).inline()
    assert (run.phase, results(run)["winner"], run.warnings) == ("completed", "skipped", [])


def test_a_vocabulary_from_a_set_is_explained_wherever_the_winner_is_shown(project, cluster):
    write(project, "Vocabulary", search={"concurrency": 1})
    assert "sorted(set(...))" in project.tune(cluster).stderr
    status = tuner.open_run(project.run).status()
    assert [check["outcome"] for check in status["checks"]] == ["passed", "failed"]
    [warning] = status["warnings"]
    assert "self.vocabulary" in warning
    assert tuner.open_run(project.run).best()["warnings"] == [warning]
    for command in ("status", "best"):
        assert warning in project.call("tuner", command, project.run).stdout
    assert b"self.vocabulary" in render_report(project.inline())
    with pytest.warns(UserWarning, match="self.vocabulary"):
        tuner.load_best(project.run)


def test_several_ranks_check_a_resume_together(project, cluster):
    write(project, "WarmUp", resources={"workers": 2}, search={"concurrency": 1}).tune(cluster)
    [resume, winner] = project.status()["checks"]
    assert (resume["outcome"], resume["attributes"]) == ("failed", ["self.ramp"])
    assert winner["outcome"] == "passed"


@pytest.mark.slow
def test_a_check_stands_if_its_folder_cannot_be_removed(project, monkeypatch, tmp_path):
    remove = os.rmdir

    def remove_unless_of_a_check(path, **options):
        if os.path.basename(path).startswith("tuner-check-"):
            raise OSError(errno.ENOTEMPTY, "Directory not empty")
        remove(path, **options)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "rmdir", remove_unless_of_a_check)
    run = write(project, "Bookkeeping", search={"method": "random", "trials": 1, "halving": False}).inline()
    assert results(run) == {"winner": "passed"}
