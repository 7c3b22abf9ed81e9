"""No process that a trial leaves behind runs beside a later one."""

import signal

import pytest

from tests.support import runs_of

pytestmark = pytest.mark.slow
INLINE = ("tune-run", "search.yaml", "--address", "inline")


def search(function, *entries):
    objective = {"metric": "score", "mode": "max"}
    base = {"ending": "return", "number": 0}
    queue = {"runs": runs_of(*entries), "search": {"method": "queue"}}
    return {"task": f"leaving.py:{function}", "base": base, "objective": objective, **queue}


def test_children_and_daemons_end_with_their_trial(project):
    project.write(search("leave", {"number": 1}, {"ending": "raise"}, {"number": 2}))
    project.call(*INLINE)
    assert [note["count"] for note in project.notes("survivors")] == [0, 0, 0]


def test_they_end_when_an_inline_search_is_killed(project):
    project.write(search("leave", {"ending": "kill"}))
    project.call(*INLINE, code=-signal.SIGKILL)
    project.call(*INLINE)
    assert [note["count"] for note in project.notes("survivors")] == [0, 0]


def test_they_end_with_a_killed_worker(project, cluster):
    project.write(search("leave", {"ending": "kill"})).tune(cluster)
    assert [note["count"] for note in project.notes("survivors")] == [0, 0]


def test_a_pool_that_the_code_still_holds_serves_the_next_trial(project):
    project.write(search("use_pools", {"number": 1}, {"number": 2}))
    project.call(*INLINE)
    first, second = project.notes("pools")
    assert first == second
    assert first["are_alive"]
