import errno
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.runners.task.searches import BACKBONE, LARGE, assert_winner_loads, scores_of
from tests.support import Project
from tuner.runners.task import saving
from tuner.runners.task.attempt import TaskAttempt
from tuner.storage.store import checksum
from tuner.training.checkpoint import staging


@pytest.fixture
def large(project):
    return project.write(BACKBONE, search={"trials": 1}, base={"ballast": LARGE}, loop={"log_every": "1 steps"})


@pytest.mark.slow
def test_training_continues_during_a_save_which_counts_only_once_it_is_whole(large, tmp_path, monkeypatch):
    def events_of(project):
        events = []

        def spy(event):
            if file := event.get("file") or event.get("weights"):
                assert checksum(project.run / file["path"]) == file["crc"]
            events.append((event["event"], event["at"]["steps"] if isinstance(event.get("at"), dict) else None))

        return project.inline(("loop.checkpoint_every", "3 steps"), ("loop.length", "5 steps"), spy=spy), events

    with monkeypatch.context() as patch:
        patch.setattr(staging, "MIN_STAGED_BYTES", float("inf"))
        in_foreground = Project(tmp_path / "foreground/project")
        in_foreground.file.write_text(large.file.read_text())
        expected_run, expected_events = events_of(in_foreground)

    has_stepped = threading.Event()
    write, on_step = saving.write_packed, TaskAttempt.on_step
    written = {}

    def write_late(packed, file):
        if file.parent.name.endswith("-3"):
            assert has_stepped.wait(60)
            written["ballast"] = packed["held"]["ballast"].clone()
        write(packed, file)

    def note_step(self, at):
        if at.steps == 3:
            written["expected"] = self.trainer.task.ballast.detach().clone()
        if at.steps == 4:
            has_stepped.set()
        on_step(self, at)

    monkeypatch.setattr(saving, "write_packed", write_late)
    monkeypatch.setattr(TaskAttempt, "on_step", note_step)
    run, events = events_of(large)
    assert written["ballast"].equal(written["expected"])
    assert events == expected_events
    assert scores_of(run) == scores_of(expected_run)
    assert_winner_loads(run)


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["weights-", "checkpoint-"])
def test_a_failed_save_stops_the_search_and_loses_nothing(large, monkeypatch, failing):
    write = saving.write_packed

    def fill_the_disk(packed, file):
        write(packed, file)
        path = str(file.relative_to(large.run))  # pytest's own folder may be named pytest-4
        if failing in path and ("-4/" in path or file.stem.endswith("-4")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(saving, "write_packed", fill_the_disk)
        stopped = large.inline()
    assert stopped.status()["state"] == "failed"
    assert "the disk is full" in stopped.status()["reason"]
    assert stopped.state.trials[0].checkpoints[-1].at.steps == 2
    assert_winner_loads(stopped)
    run = large.inline()
    assert len(scores_of(run)[0]) == 3
    assert_winner_loads(run)


@pytest.mark.slow
def test_a_save_that_is_under_way_when_the_task_raises_still_counts(large):
    trial = large.inline(("base.raise_at", 2)).state.trials[0]
    assert trial.reason == "ValueError: as asked"
    assert [file.at.steps for file in trial.checkpoints] == [2]


@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]),
    rows=st.integers(0, 5),
    start=st.integers(0, 3),
)
@pytest.mark.slow
def test_a_staged_copy_keeps_values_and_ties_whatever_training_does_next(dtype, rows, start):
    whole = torch.arange(rows * 3).reshape(rows, 3).to(dtype)
    state = {
        "ballast": torch.empty(staging.MIN_STAGED_BYTES, dtype=torch.uint8),
        "tensors": [whole, whole[start:].T, whole[:1].expand(-1, 3), whole.conj(), torch.eye(2).to_sparse()],
        "parameter": torch.nn.Parameter(torch.ones(2)),
    }
    expected = [tensor.clone() for tensor in state["tensors"]]
    staged = staging.StagingBuffer().stage(state)
    for tensor in (whole, state["tensors"][-1].values(), state["parameter"].data):
        tensor.zero_()
    torch.testing.assert_close(staged["tensors"], expected)
    assert staged["parameter"].tolist() == [1, 1]
    if rows > start:
        assert len({tensor.untyped_storage().data_ptr() for tensor in staged["tensors"][:3]}) == 1


def test_the_buffer_is_reused_and_is_not_taken_from_a_machine_short_of_memory(monkeypatch):
    buffer = staging.StagingBuffer()
    state = [torch.ones(LARGE)]
    first = buffer.stage(state)
    assert buffer.stage(state)[0].data_ptr() == first[0].data_ptr()
    monkeypatch.setattr(staging, "MAX_SHARE_OF_FREE_MEMORY", 0)
    assert staging.StagingBuffer().stage(state) is None
