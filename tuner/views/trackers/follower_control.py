"""The driver's side of the follower: starting it, passing on its warnings, and letting it finish."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from tuner.record.run import Run
from tuner.spec.settings.blocks import Tracking
from tuner.views.trackers.follower import TRACKERS, Follower


@contextmanager
def following(run: Run, tracking: Tracking, warn: Callable[[str], None]) -> Iterator[None]:
    """Keeps Comet and TensorBoard up to date with a run during the block, if the search file turns them on."""
    if not any(getattr(tracking, key) for key in TRACKERS):
        yield
        return
    with closing(Follower(run, warn)) as follower:
        yield
        follower.finish()
