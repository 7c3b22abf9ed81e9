"""Estimates how far a search has come and how long it will still take, from its record alone."""

from __future__ import annotations

from dataclasses import dataclass

from tuner.core.states import SearchState, TrialState
from tuner.record.state import RunState
from tuner.spec.settings.amounts import parse_amount


@dataclass(frozen=True)
class Forecast:
    """What is left of a search. Each is None while nothing can be said."""

    progress: float | None = None  # the share of the search that is done
    seconds_left: float | None = None  # of searching, so for an interrupted search once it is resumed


def forecast(state: RunState, seconds: float) -> Forecast:
    """Returns what is left of a search whose clock shows `seconds`."""
    if state.ending and state.ending.state is SearchState.COMPLETED:
        return Forecast(1.0, 0.0)
    if not state.drivers:
        return Forecast()
    search = state.drivers[-1].settings["search"]
    shares = []
    if trials := search["trials"]:
        shares.append((len(state.trials) - state.counts[TrialState.RUNNING] / 2) / (trials + state.added))
    if search["budget"]:
        budget = parse_amount(search["budget"])
        shares.append(state.spent[budget.unit] / budget.value)
    if search["timeout"]:
        shares.append(seconds / parse_amount(search["timeout"]).value)
    if not any(shares):
        return Forecast()
    share = min(1.0, max(shares))
    return Forecast(share, seconds * (1 - share) / share)
