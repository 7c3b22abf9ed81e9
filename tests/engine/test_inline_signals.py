"""An inline trial shares its process, and so its signals, with the driver."""

from contextlib import suppress

import pytest

from tests.support import runs_of
from tuner.errors import Interrupted

SEARCH = {"task": "terminated.py:train", "base": {"how": None}, "objective": {"metric": "score", "mode": "max"}}


@pytest.mark.parametrize(("how", "score"), [("exits", 2), ("returns", 2), ("raises", 2), ("takes no notice", 1)])
def test_a_trial_that_a_sigterm_ends_is_not_completed(project, how, score):
    project.write(SEARCH, search={"method": "queue"}, runs=runs_of({"how": how}))
    with suppress(Interrupted):
        project.inline()
    assert project.inline().best()["score"] == score
