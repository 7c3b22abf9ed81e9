import random
import shutil

import pytest

import tuner
from tests.support import NOISY, outcomes, runs_of
from tuner.errors import InputError


def at_event(count):
    seen = iter(range(1, 10**6))
    return lambda _: next(seen) == count


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"search": {"method": "grid"}, "space": {"allocate|lr": [0.1, 0.01, 0.001]}},
        {"plateau": {"ewma_delta": 0.2, "step_delta": 0.2, "patience": 2}},
    ],
    ids=["random", "grid", "plateau"],
)
@pytest.mark.slow
def test_a_search_cut_again_and_again_ends_as_one_left_alone(project, changes):
    project.write(NOISY | changes, loop={"checkpoint_every": "4 steps"})
    expected = outcomes(project.inline(("name", "alone")).status())
    rng, cuts = random.Random(0), 0
    while project.crash_inline(at_event(rng.randint(1, 9))):
        cuts += 1
    assert cuts > 5
    assert outcomes(project.status()) == expected


@pytest.mark.parametrize("method", ["auto", "tpe", "random"])
def test_a_larger_limit_extends_the_run_with_its_rungs_intact(project, method):
    runs = [{"name": "baseline", "allocate|x": 0.5}]
    project.write(space={"allocate|x": {"uniform": [0, 1]}}, runs=runs, search={"method": method, "trials": 9})
    before = outcomes(project.inline().status())
    after = project.inline(("search.trials", 12), ("runs", [*runs, {"name": "poor", "allocate|x": 0.001}])).status()
    assert outcomes(after)[:9] == before
    assert len({trial["params"]["x"] for trial in after["trials"]}) == 12
    assert (after["trials"][9]["name"], after["trials"][9]["state"], len(after["trials"][9]["scores"])) == (
        "poor",
        "pruned",
        1,
    )


def test_a_larger_budget_goes_on_with_the_trial_that_it_cut(project):
    project.write(NOISY, search={"budget": "6 epochs"})
    assert [(trial["state"], len(trial["scores"])) for trial in project.inline().status()["trials"]] == [
        ("completed", 4),
        ("paused", 2),
    ]
    assert [len(trial["scores"]) for trial in project.inline(("search.budget", "8 epochs")).status()["trials"]] == [
        4,
        4,
    ]
    assert len(project.notes("steps")) == 8 * 6


def test_a_finished_run_is_shown_without_ray_and_left_as_it_was(project):
    project.write(NOISY).inline()
    before = {file: file.read_bytes() for file in project.run.rglob("*.jsonl")}
    shown = project.call(
        "python", "-c", "import sys, tuner; tuner.run('search.yaml'); print('ray' in sys.modules)"
    ).stdout
    assert "already finished" in shown and "Best: trial" in shown and shown.endswith("False\n")
    assert {file: file.read_bytes() for file in project.run.rglob("*.jsonl")} == before


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("base.dropout", 0.5, "base.dropout: was 0.2, is now 0.5"),
        ("objective.mode", "max", "objective.mode: was 'min', is now 'max'"),
        ("loop.length", "5 epochs", "loop.length: was '4 epochs', is now '5 epochs'"),
        ("task", "noisy:Noisy", "task: was 'noisy.py:Noisy'"),
        ("repeats.seeds", 2, "repeats.seeds: was None, is now 2"),
    ],
)
def test_a_change_that_makes_scores_incomparable_is_refused(project, key, value, expected):
    project.write(NOISY, search={"trials": 1}).inline()
    with pytest.raises(InputError, match="--name") as caught:
        project.inline((key, value))
    assert expected in str(caught.value)


def test_other_changes_are_fine(project):
    project.write(NOISY, search={"trials": 1}).inline()
    same = [("loop.length", "4.0 Epochs"), ("loop.accumulate", 1), ("loop.log_every", "2 steps"), ("resources.cpu", 2)]
    assert len(project.inline(*same, ("search.trials", 2), ("search.method", "tpe")).state.trials) == 2


def test_mended_code_retries_the_failed_and_the_winner_keeps_its_own(project, capsys):
    project.write(runs=runs_of({"x": 0.9}, {"x": 0.1, "fault": "raise"})).inline()
    task = project.folder / "scripted.py"
    task.write_text(task.read_text().replace('fault == "raise"', "False") + "\n    is_mended = True\n")
    run = project.inline(retry_failed=True)
    assert "code has changed" in capsys.readouterr().err
    assert [driver.code_changed for driver in run.state.drivers] == [False, True]
    assert [(trial["state"], len(trial["scores"])) for trial in run.status()["trials"]] == [("completed", 3)] * 2
    assert not hasattr(tuner.load_best(run), "is_mended")


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:100], lambda data: data[:-200] + bytes(200)], ids=["cut short", "overwritten"]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(project, spoil):
    project.write(NOISY, search={"trials": 1}, loop={"checkpoint_every": "5 steps"}, keep={"checkpoints": 2})
    expected = outcomes(project.inline(("name", "alone")).status())
    project.crash_inline(lambda event: event["event"] == "checkpoint" and event["at"]["steps"] == 15)
    (newest,) = project.run.glob("trials/0000/checkpoint-*-15/state.pt")
    newest.write_bytes(spoil(newest.read_bytes()))
    stray = project.run / "trials/0000/weights-9.9-9.pt"
    stray.write_bytes(b"half")
    (project.folder / ".steps").unlink()
    assert outcomes(project.inline().status()) == expected
    assert project.notes("steps")[0]["step"] == 10
    assert not stray.exists()


def test_a_run_copied_elsewhere_goes_on_there(project, tmp_path):
    project.write(NOISY, loop={"checkpoint_every": "4 steps"})
    expected = outcomes(project.inline(("name", "alone")).status())
    project.crash_inline(at_event(25))
    project.folder = shutil.move(project.folder, tmp_path / "elsewhere")
    project.file = project.folder / "search.yaml"
    assert outcomes(project.inline(("name", "project")).status()) == expected


def test_a_folder_that_is_no_run_is_left_alone(project):
    project.run.mkdir(parents=True)
    (project.run / "thesis.tex").touch()
    with pytest.raises(InputError, match="is not a run"):
        project.write(NOISY).inline()
