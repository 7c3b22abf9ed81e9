"""A worker that a trial has damaged is replaced, and the next trial is not blamed."""

import pytest

from tests.support import COUNTING, hash_under, runs_of
from tuner.engine.health import may_stem_from_process
from tuner.errors import StorageError


def search(project, cluster, *faults, **changes):
    """Returns each trial's state, and the trials that each worker process started."""
    runs = runs_of(*({"fault": fault, "x": index} for index, fault in enumerate(faults)))
    project.write(COUNTING, runs=runs, search={"concurrency": 1}, **changes).tune(cluster)
    by_process = {}
    for start in project.notes("starts"):
        by_process.setdefault(start["pid"], []).append(start["x"])
    return [trial["state"] for trial in project.status()["trials"]], list(by_process.values())


def test_only_a_failure_that_could_be_the_workers_is_retried_and_only_once(project, cluster):
    faults = ["leak memory"] * 3 + ["raise an error", "need too much", None]
    states, workers = search(project, cluster, *faults)
    assert states == ["completed"] * 3 + ["failed", "failed", "completed"]
    assert workers == [[0, 1, 2], [2, 3, 4], [4, 5]]
    assert project.status()["trials"][4]["reason"].startswith("out of memory")


def test_a_damaged_worker_is_replaced_before_the_next_trial_by_one_with_the_files_hash_seed(project, cluster):
    faults = ["leak files", "leak threads", "break the collector", None]
    states, workers = search(project, cluster, *faults, environment={"variables": {"PYTHONHASHSEED": "7"}})
    assert states == ["completed"] * 4
    assert workers == [[0], [1], [2], [3]]
    assert {start["hash"] for start in project.notes("starts")} == {hash_under("7")}


@pytest.mark.parametrize(
    ("error", "is_suspect"),
    [
        (RuntimeError("can't start new thread"), True),
        (RuntimeError("std::bad_alloc"), True),
        (ValueError("I/O operation on closed file."), True),
        (OSError(24, "Too many open files"), True),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), False),
        (FileNotFoundError(2, "No such file or directory"), False),
    ],
)
def test_which_errors_could_be_the_workers_also_when_wrapped(error, is_suspect):
    wrapped = StorageError("Cannot write the weights")
    wrapped.__context__ = error
    assert may_stem_from_process(error) == may_stem_from_process(wrapped) == is_suspect
