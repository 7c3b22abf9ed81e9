"""Saves and replays how a task's attributes and containers have changed since setup."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from tuner.errors import TaskError
from tuner.training.data.loader import Loader
from tuner.training.introspection.kinds import CONTAINERS, DATA_TYPES, SELF_SAVING, Kind, kind_of, only_trains
from tuner.training.introspection.members import ABSENT, Members, is_untouched, members_of, set_members
from tuner.training.state.blueprints import BlueprintWriter, Unsavable
from tuner.training.state.graph import STATE, Node, StateGraph, contains
from tuner.training.state.rebuilding import BlueprintReader

# The changes of one owner: {"set": {key: value}, "removed": [key], "unsaved": [key]}, or for a container
# {"keys": [...], "values": [...]} or {"unsaved": []}.
Change = dict[str, Any]

_LOOPS_OWN = ("trial", "training")  # the task's attributes that the loop sets


def _is_weights(value: Any, kind: Kind) -> bool:
    return _is_state(value, kind) and not only_trains(value)


def _is_state(value: Any, kind: Kind) -> bool:
    return (kind is Kind.TENSOR or kind in SELF_SAVING) and not isinstance(value, (Loader, *DATA_TYPES))


def _is_same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    return type(before) is type(now) and kind_of(now) is Kind.SCALAR and bool(before == now)


def _is_list_of_parameters(owner: Node) -> bool:
    """Its order is always saved: it may come from a set, and a list of averages may run beside it."""
    if owner.kind is not Kind.SEQUENCE or not owner.members:
        return False
    return all(isinstance(member, nn.Parameter) for member in owner.members.values())


def _name_of(owner: Node, key: Any) -> str:
    label = key[1] if isinstance(key, tuple) else key
    return f"{owner.name}.{label}" if owner.name else str(label)


class Changes:
    """Compares what each object of setup holds now with what it held then.

    The changes fall into two parts, since a resume that runs `start_epoch` again needs them from different times.

    Args:
        baseline: What setup made.
        transient: Names that are left out.
        weights_only: Whether to leave out what only training needs.
        plain: Whether to take the changes in plain values. The others are those in which tensors, modules or the like
            take part, and all those within a module or an optimizer.
    """

    def __init__(
        self, baseline: StateGraph, transient: tuple[str, ...], *, weights_only: bool, plain: bool = False
    ) -> None:
        self.unsaved: list[str] = []  # the names whose values `save` could not write
        self._baseline = baseline
        self._transient = transient
        self._weights_only = weights_only
        self._plain = plain

    def _holds_state(self, value: Any) -> bool:
        is_wanted = _is_weights if self._weights_only and not self._plain else _is_state
        return value is not ABSENT and contains(value, is_wanted)

    def _owners(self) -> Iterator[Node]:
        for node in self._baseline:
            scope = node.scope
            if node.members is None or node.kind is Kind.STATEFUL or isinstance(node.value, tuple | frozenset):
                continue
            if scope.is_transient or (scope.is_delegated and node.kind is not Kind.MODULE):
                continue
            if self._plain and (scope.in_model or node.kind in SELF_SAVING):
                continue
            if scope.in_state and node.kind not in SELF_SAVING:
                continue  # it is saved whole, with `self.state`
            if not (self._weights_only and (scope.only_trains or node.kind is Kind.OPTIMIZER)):
                yield node

    def _changed_keys(self, owner: Node, now: Members) -> list[Any]:
        before = owner.members or {}
        counts_all = owner.scope.in_model or owner.kind in SELF_SAVING
        keys = []
        for key in {**before, **now}:
            old = before.get(key, ABSENT)
            new = now.get(key, ABSENT)
            if _is_same(old, new) or _name_of(owner, key) in (STATE, *_LOOPS_OWN, *self._transient):
                continue
            if self._weights_only and only_trains(new):
                continue
            is_other_loader = isinstance(new, Loader) and id(new) in self._baseline.by_id and not self._weights_only
            is_plain = not (counts_all or is_other_loader or self._holds_state(new) or self._holds_state(old))
            if is_plain == self._plain:
                keys.append(key)
        return keys

    def _container_counts(self, owner: Node) -> bool:
        is_plain = not (owner.scope.in_model or self._holds_state(owner.value) or self._holds_state(owner.members))
        return is_plain == self._plain

    def save(self, writer: BlueprintWriter, *, is_as_set_up: bool = False) -> dict[str, Change]:
        """Returns the changes by owner. `is_as_set_up` says that a walk has just found every owner untouched."""
        changes = {}
        for owner in self._owners():
            if is_as_set_up and not _is_list_of_parameters(owner):
                continue
            now = members_of(owner.value, owner.kind)
            if is_untouched(owner.members or {}, now) and not _is_list_of_parameters(owner):
                continue
            if owner.kind not in CONTAINERS:
                if keys := self._changed_keys(owner, now):
                    changes[owner.name] = self._save_attributes(owner, now, keys, writer)
            elif self._container_counts(owner):
                changes[owner.name] = self._save_container(owner, now, writer)
        return changes

    def _save_attributes(self, owner: Node, now: Members, keys: list[Any], writer: BlueprintWriter) -> Change:
        change: Change = {"set": {}, "removed": [], "unsaved": []}
        for key in keys:
            if key not in now:
                change["removed"].append(key)
                continue
            try:
                change["set"][key] = writer.write(now[key])
            except Unsavable as error:
                change["unsaved"].append(key)
                self.unsaved.append(_name_of(owner, key))
                _warn_unsavable(_name_of(owner, key), now[key], error)
        return change

    def _save_container(self, owner: Node, now: Members, writer: BlueprintWriter) -> Change:
        try:
            return {"keys": list(map(writer.write_key, now)), "values": list(map(writer.write, now.values()))}
        except Unsavable as error:
            self.unsaved.append(owner.name)
            _warn_unsavable(owner.name, owner.value, error)
            return {"unsaved": []}

    def restore(self, changes: dict[str, Change], reader: BlueprintReader, *, undoes_all: bool, removes: bool) -> None:
        """Makes the saved changes, and undoes others.

        Args:
            undoes_all: Whether other changes are undone everywhere, or only within modules and optimizers.
            removes: Whether what the task had deleted, emptied or popped is taken away.
        """
        for owner in self._owners():
            change = changes.get(owner.name, {})
            in_model = owner.scope.in_model or owner.kind in SELF_SAVING
            now = members_of(owner.value, owner.kind)
            undoes = (undoes_all or in_model) and not is_untouched(owner.members or {}, now)
            if not change and not undoes:
                continue
            if owner.kind in CONTAINERS:
                if not removes and len(change.get("values", now)) < len(now):
                    continue
                members = self._container_members(owner, now, change, reader)
            else:
                undone = self._changed_keys(owner, now) if undoes else []
                members = _attribute_members(owner, now, undone, change, reader, removes=removes or in_model)
            if members is not now:
                set_members(owner.value, owner.kind, members)

    def _container_members(self, owner: Node, now: Members, change: Change, reader: BlueprintReader) -> Members:
        if "values" in change:
            try:
                return dict(zip(map(reader.read, change["keys"]), map(reader.read, change["values"]), strict=True))
            except LookupError as error:
                _warn_unrestorable(owner.name, error)
        elif not change and self._container_counts(owner):
            return owner.members or {}
        return now


def _attribute_members(
    owner: Node, now: Members, undone: list[Any], change: Change, reader: BlueprintReader, *, removes: bool
) -> Members:
    before = owner.members or {}
    members = {**dict.fromkeys(before, ABSENT), **now}  # in setup's order, which is that of a Sequential's layers
    for key in undone:
        if key not in change.get("unsaved", ()):
            members[key] = before.get(key, ABSENT)
    if removes:
        members.update(dict.fromkeys(change.get("removed", ()), ABSENT))
    for key, written in change.get("set", {}).items():
        if written is None and not removes:
            continue
        try:
            members[key] = reader.read(written)
        except LookupError as error:
            members[key] = now.get(key, ABSENT)
            _warn_unrestorable(_name_of(owner, key), error)
    return {key: value for key, value in members.items() if value is not ABSENT}


def save_task_state(state: dict[str, Any], writer: BlueprintWriter) -> Any:
    """Writes `self.state`, all of which has to be savable."""
    try:
        return writer.write(state)
    except Unsavable as error:
        where = _path_to(error.value, state, set()) or ""
        raise TaskError(
            f"self.state{where} is a {error}, which cannot be saved. Keep numbers, text, containers, arrays, tensors "
            "and modules there, and rebuild the rest in setup."
        ) from None


def _path_to(target: Any, value: Any, seen: set[int]) -> str | None:
    kind = kind_of(value)
    if value is target:
        return ""
    if id(value) in seen or (kind not in CONTAINERS and kind is not Kind.OBJECT):
        return None
    seen.add(id(value))
    for key, member in members_of(value, kind).items():
        rest = _path_to(target, member, seen)
        if rest is not None:
            step = {Kind.DICT: f"[{key!r}]", Kind.OBJECT: f".{key}"}.get(kind, "[...]")
            return step + rest
    return None


def _warn_unsavable(name: str, value: Any, error: Unsavable) -> None:
    if contains(value, lambda _, kind: kind in (Kind.MODULE, Kind.OPTIMIZER)):
        warnings.warn(
            f"self.{name} was made after setup and holds a {error}, so a resumed trial cannot make it again. "
            "Make it in setup.",
            stacklevel=1,
        )


def _warn_unrestorable(name: str, error: LookupError) -> None:
    warnings.warn(f"self.{name} was saved, but is not restored: {error}.", stacklevel=1)
