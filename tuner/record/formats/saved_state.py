"""Gives a task's weights and checkpoints of formats 1 and 2 the keys that today's have."""

from __future__ import annotations

import re
from typing import Any

State = dict[str, Any]

_LINE = re.compile(r":\d+(?= )")


def upgraded(saved: State) -> State:
    """Returns a task's saved state with today's keys. None stands for a part that its release did not record.

    Anything else, such as a bare `state_dict` for a warm start, is returned as it is.
    """
    if "held" not in saved or "plain_changes" in saved:
        return saved
    if "changes" not in saved:
        saved = _from_format_1(saved)
    return _from_format_2(saved)


def _from_format_1(saved: State) -> State:
    """Format 1 has only the `state_dict`s and `self.state`."""
    added: State = {"changes": None, "unexported": [], "plain": {"state": saved["state"]}, "has_export": False}
    saved = {**added, "tensors": {"constants": {}}, **saved}
    if "ranks" not in saved:
        return saved
    # It names a call of `trial.every` by its line, which may have moved. So each now stands for its whole function.
    calls = sorted(saved["counters"]["_gates"].items(), key=lambda call: call[1])
    gates = {_LINE.sub("", name): gate for name, gate in calls}
    saved["counters"]["_gates"] = gates
    for rank in saved["ranks"]:
        feed = rank["feed"]
        start = {"epochs": feed["epochs"], "steps": saved["counters"]["steps"], "random": feed.get("random_at_start")}
        feed |= {"start": start | {"generators": {}, "gates": gates}, "loaders_made": {}, "generators_at_open": {}}
        rank["tensors"] = {}
    return saved


def _from_format_2(saved: State) -> State:
    """Format 2 has no plain values, and its fingerprint cannot be compared with today's."""
    saved = saved | {"plain_changes": None, "outer_values": None, "estimators": {}, "unsaved": [], "iterators": []}
    saved["attributes"] = {"digests": {}, "changed": []}
    for blueprint in saved.get("blueprints", ()):  # a schedule that was made after setup names its classes
        if blueprint.get("class") == ["tuner.spec.amounts", "Amount"]:
            blueprint["class"] = ["tuner.spec.settings.amounts", "Amount"]
    for rank in saved.get("ranks", ()):
        feed = rank["feed"]
        feed["values_at_open"] = None
        for start in filter(None, (feed["start"], *feed["loaders_made"].values())):
            start["plain_values"] = None
    return {"setup": None, **saved}
