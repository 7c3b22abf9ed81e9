"""What all trackers share: following the record, and keeping count of what their tool has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from tuner.record.run import Run
from tuner.views.model.trials import TrialDetails, TrialTable
from tuner.views.trackers.journal import Batch, Cursor, Journal


class Tracker(ABC):
    """Keeps another tool up to date with a run. It lives in the follower, so it cannot slow training.

    A subclass writes `deliver`. Each entry is delivered once: a batch whose delivery raises comes again in the next
    round, with whatever has been added to it.

    Args:
        run: The run.
        settings: What the search file has under the tracker's key in `tracking`, as plain data.

    Attributes:
        journal: The run's entries.
        delivered: How far the tool has each trial's entries. To resume, a subclass fills this in as it starts.
    """

    def __init__(self, run: Run, settings: Any) -> None:
        self.run = run
        self.settings = settings
        self.journal = Journal(run.store)
        self.delivered: dict[int, Cursor] = {}

    @abstractmethod
    def deliver(self, trial: TrialDetails, batch: Batch) -> None:
        """Gives the tool a trial's new entries, which are `self.journal.entries(batch)`."""

    def due(self, batches: list[Batch]) -> list[Batch]:
        """Returns those that are delivered in this round of a running search. The others go on growing."""
        return batches

    def is_stuck(self) -> bool:
        """Returns whether a round waits for something that no longer answers. Another thread asks, and may wait."""
        return False

    def pending(self, *, is_last: bool) -> list[Batch]:
        """Returns all that the tool lacks, of which `due` chooses."""
        return self.journal.batches_after(self.delivered)

    def catch_up(self, *, is_last: bool) -> None:
        """Reads what has been added to the run, and delivers it. The last round comes after the search has stopped."""
        self.journal.refresh()
        batches = self.pending(is_last=is_last)
        if not is_last:
            batches = self.due(batches)
        if not batches:
            return
        state = self.journal.state
        table = TrialTable(state)
        for batch in batches:
            self.deliver(table.details(state.trial(batch.trial)), batch)
            self.delivered[batch.trial] = batch.end
