"""Joining the series of a trial's attempts, and reading them from W&B's files."""

import itertools
import os
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.views.trackers.series import JoinedSeries, Point, Seam, continued, side_by_side


@pytest.mark.parametrize(
    ("held", "new", "kept", "added"),
    [
        ([1, 2], [1, 2, 3], None, [3]),  # replayed from the start
        ([1, 2, 3], [3, 4], 2, [4]),  # replayed from a checkpoint
        ([0, 1], [0, 1], 2, [2, 3]),  # the script counts the steps, and starts again
        ([0, 1, 2], [0, 1], 2, [3]),  # and the first attempt went on after its checkpoint
        ([0, 0], [0, 0, 0], None, [0]),  # MLflow does not count
        ([0, 0], [0], 2, [0]),
        ([1, 2], [2, 3], 2, [2, 3]),  # the checkpoint lies between two points of one step
        ([1, 2, 3], [3, 3, 4], 2, [3, 4]),  # and so does the kill
    ],
)
def test_a_later_attempt_adds_only_what_it_has_not_replayed(held, new, kept, added):
    held, new = ([Point(step, 0, 0) for step in steps] for steps in (held, new))
    assert [point.step for point in continued(held, new, kept, 0)] == added


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), max_size=4), st.booleans())
def test_attempts_that_are_killed_anywhere_join_into_the_series_of_an_undisturbed_one(kills, is_row):
    def attempt(joined, lost=0, rows=99):
        """Logs some rows of a loop, from a checkpoint that is this many passes older than the latest."""
        del tops[max(0, len(tops) - lost) :]
        logged, left, arrived = defaultdict(list), tops[-1] if tops else None, None
        passes = [(epoch, name) for epoch in range(len(tops), 6) for name in ("a", "b", "a", f"rare{epoch % 3}", None)]
        for epoch, name in [(-1, "setup"), (-1, "a"), (-1, None), *passes][:rows]:
            if name:
                row = sum(map(len, logged.values()))
                logged[name].append(Point(row if is_row else 0, next(clock), epoch, is_row))
            elif epoch < 0:
                arrived = next(clock)
            else:
                tops.append(next(clock))
        if arrived or not left:  # or else the attempt has no seam, and has been killed in its setup
            joined.add(logged, left and Seam(left, arrived))
        return {name: [(point.step, point.value) for point in points] for name, points in joined.series.items()}

    clock, tops, joined = itertools.count(1), [], JoinedSeries()
    undisturbed = attempt(JoinedSeries())
    tops.clear()
    for rows, lost in kills:
        attempt(joined, lost, rows)
    assert attempt(joined) == undisturbed


def test_the_calls_of_wandb_log_are_joined_into_rows_and_an_open_row_waits():
    from wandb.proto.wandb_internal_pb2 import Record

    from tuner.views.trackers.wandb.records import LENGTH, script_run

    file = b""
    for step, loss in ((3, 1), (3, 2), (1, 3), (5, 4), (5, 5), (9, 6)):
        items = [{"key": "loss", "value_json": str(loss)}, {"key": "_timestamp", "value_json": "100"}]
        call = Record(request={"partial_history": {"item": items, "step": {"num": step}}}).SerializeToString()
        file += LENGTH.pack(len(call)) + call
    for open_since, expected in ((99, [(3, 2)]), (101, [(3, 2), (5, 5)])):
        points = script_run(b"", file[:-1], open_since).series["loss"]  # a kill has cut the last call off
        assert [(point.step, point.value) for point in points] == expected


@pytest.mark.slow
@given(st.lists(st.sampled_from([0, 1, 32740, 32747, 32754, 32761, 70000]), max_size=4), st.floats(0, 1))
def test_a_wandb_file_that_is_cut_off_gives_its_whole_records(sizes, share):
    from tuner.core.wandb_file import pack, unpack

    records = [os.urandom(size) for size in sizes]
    file = pack(records)
    assert list(unpack(file)) == records
    cut = int(len(file) * share)
    whole = [record for count, record in enumerate(records, 1) if len(pack(records[:count])) <= cut]
    assert list(unpack(file[:cut])) == whole


@given(st.lists(st.tuples(st.booleans(), st.sampled_from(["score", "loss"])), max_size=12), st.integers(0, 12))
def test_a_series_only_grows_whoever_logs_what_and_when_and_no_point_of_the_code_is_lost(calls, opened):
    recorded, logged, sent = defaultdict(list), defaultdict(list), {}
    for time, (is_logged, name) in enumerate([*calls, (False, "score")]):
        (logged if is_logged and time >= opened else recorded)[name].append(Point(time, time, time))
        options = {"scores": {"score"}, "best": set(), "since": opened, "is_finished": time == len(calls)}
        now = side_by_side(recorded, logged, **options)
        assert all(now[name][: len(points)] == points for name, points in sent.items())
        sent = {name: list(points) for name, points in now.items()}
    assert sent["score"] == recorded["score"]
    assert all(points in (sent[name], sent.get(f"{name}_logged")) for name, points in logged.items())


def test_the_codes_own_series_stands_even_if_the_reports_have_more_points():
    def points(*steps):
        return [Point(step, step, 1 / step) for step in steps]

    recorded = {"score": points(20, 40), "loss": points(20, 40), "only reported": points(20)}
    logged = {"score": points(20, 40), "loss": points(39)}
    both = side_by_side(recorded, logged, scores={"score"}, best=set(), since=0, is_finished=True)
    assert both == recorded | logged
