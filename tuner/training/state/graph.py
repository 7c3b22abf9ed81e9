"""Walks a task's attributes, and gives each object there a name that is the same in every process."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from tuner.training.data.datasets import MAX_TRANSFORMS, generators_in, wrapped_by
from tuner.training.data.loader import Loader
from tuner.training.introspection.kinds import (
    CONTAINERS,
    DATA_TYPES,
    SCALAR_TYPES,
    SELF_SAVING,
    Kind,
    is_parameter,
    kind_of,
    only_trains,
)
from tuner.training.introspection.members import (
    BUFFER,
    CLASS,
    HOOK_TABLES,
    PARAMETER,
    SUBMODULE,
    Members,
    is_untouched,
    members_of,
)

# A longer container is most likely data, unless it holds modules or the like. A large model has many tensors, though.
MAX_ITEMS = 1000
MAX_TENSORS = 20_000
MAX_SLOTS = 100_000
MIN_ADDRESS = 2**32  # a larger integer key may be the `id` of a parameter
STATE = "state"


@dataclass(frozen=True)
class Scope:
    """Where an object lies, which decides how much of it is saved."""

    in_state: bool = False  # in `self.state`, which is saved whole
    in_model: bool = False  # in a module or an optimizer, where a changed number is saved too
    is_delegated: bool = False  # in a cached value, or in an object whose own `state_dict` says what to save
    only_trains: bool = False
    is_transient: bool = False


@dataclass(slots=True)
class Node:
    """One object that the walk has reached."""

    name: str
    value: Any
    kind: Kind
    scope: Scope
    key: Any = None  # in its owner's members
    owner: Node | None = None
    members: Members | None = None  # as they were during the walk; None where they were not read

    @property
    def is_registered(self) -> bool:
        """Whether the `state_dict` of the module above it includes it."""
        in_module = self.owner is not None and self.owner.kind is Kind.MODULE
        return in_module and type(self.key) is tuple and self.key[0] in (PARAMETER, BUFFER, SUBMODULE)


class _Rank(IntEnum):
    """Which path names an object that several paths lead to. A position may differ between processes; a key cannot."""

    KEYED = 0
    POSITIONAL = 1
    INDIRECT = 2
    TRANSIENT = 3
    TENSOR = 4
    KEYED_BY_OBJECTS = 5


def ends_of(container: Any) -> list[Any]:
    """The first and last values of a container, which stand for a long one."""
    values = container.values() if isinstance(container, dict) else container
    if not values:
        return []
    if isinstance(container, set | frozenset):
        return [next(iter(values))]
    return [next(iter(values)), next(reversed(values))]


def _is_data(container: Any, *, is_shared: bool) -> bool:
    if len(container) <= (MAX_TRANSFORMS if is_shared else MAX_ITEMS):
        return False
    ends = ends_of(container)
    if any(kind_of(end) in SELF_SAVING or is_parameter(end) for end in ends):
        return False
    if is_shared:
        return True
    if ends[-1] is None or all(type(end) in (int, float, bool) for end in ends):
        return len(container) > MAX_SLOTS  # such as a replay buffer that has yet to be filled, and its priorities
    return len(container) > MAX_TENSORS or not all(kind_of(end) is Kind.TENSOR for end in ends)


def _order_in_a_set(value: Any) -> str:
    """Sorts a set's members by their structure. Those that tie can take each other's state."""
    kind = kind_of(value)
    if kind is Kind.MODULE:
        return repr(value)
    if kind is Kind.TENSOR:
        return f"{value.dtype} {value.shape}"
    return type(value).__qualname__


def _is_keyed_by_objects(value: Any) -> bool:
    key = next(iter(value), None)
    return kind_of(key) in (Kind.TENSOR, Kind.MODULE, Kind.OPTIMIZER) or (type(key) is int and key > MIN_ADDRESS)


def _is_data_source(node: Node) -> bool:
    """Returns whether it is a loader or a data set, in which the walk sees only generators and other data sets."""
    return isinstance(node.value, Loader) or (node.kind is Kind.OPAQUE and isinstance(node.value, Dataset))


def _to_follow(node: Node, found: Members) -> Iterable[tuple[Any, Any]]:
    if node.kind in CONTAINERS and set(map(type, found.values())) <= SCALAR_TYPES:
        return ()
    if node.kind is Kind.SET:
        return enumerate(sorted(node.value, key=_order_in_a_set))
    return found.items()


class StateGraph:
    """Every object that can be reached from a task, each under one name.

    Args:
        task: Where the walk starts.
        extras: Further roots by name, for what the task uses but may not keep.
        transient: Names below which nothing is saved.
        shared: The ids of values that belong to no one trial: data sets and cached values.
    """

    def __init__(self, task: Any, extras: dict[str, Any], transient: Collection[str], shared: Collection[int]) -> None:
        self.by_id: dict[int, Node] = {}
        self.by_name: dict[str, Node] = {}  # under its other names too
        self._transient = transient
        self._shared = shared
        self._waiting: list[deque[Node]] = [deque() for _ in _Rank]
        self._seen: list[tuple[Node, Members | None]] = []  # all that the walk has depended on
        self._add_root(Node("", task, Kind.OBJECT, Scope()))
        for name, value in extras.items():
            self._add_root(Node(name, value, kind_of(value), Scope()))

    def __iter__(self) -> Iterator[Node]:
        return iter(self.by_id.values())

    def is_current(self, transient: Collection[str], shared: Collection[int]) -> bool:
        """Returns whether a new walk from the same roots would find the same. It takes a fraction of a walk's time."""
        if transient != self._transient or shared != self._shared:
            return False
        for node, before in self._seen:
            now = self._look_into(node)
            if not (before is now if before is None or now is None else is_untouched(before, now)):
                return False
        return True

    def _add_root(self, root: Node) -> None:
        self._visit(root)
        while any(self._waiting):
            first = next(filter(None, self._waiting))
            self._visit(first.popleft())

    def _visit(self, node: Node) -> None:
        identity = id(node.value)
        if identity in self.by_id:
            self.by_name.setdefault(node.name, self.by_id[identity])
            return
        while node.name in self.by_name:  # the keys 1 and "1", say
            node.name += "'"
        self.by_id[identity] = node
        self.by_name[node.name] = node
        if identity in self._shared:
            node.scope = replace(node.scope, is_delegated=True)
        if node.kind is Kind.TENSOR or node.kind is Kind.GENERATOR:
            return
        found = self._look_into(node)
        self._seen.append((node, found))
        if not _is_data_source(node):
            node.members = found
        if not found:
            return
        scope = self._scope_within(node)
        for key, value in _to_follow(node, found):
            if type(value) not in SCALAR_TYPES and key is not CLASS:
                self._enqueue(node, key, value, scope)

    def _scope_within(self, node: Node) -> Scope:
        scope = node.scope
        if node.kind is Kind.MODULE:
            if scope.in_model and not scope.in_state and not scope.is_delegated:
                return scope
            return replace(scope, in_model=True, in_state=False, is_delegated=False)
        if node.kind is Kind.OPTIMIZER:
            return replace(scope, in_model=True, in_state=False, only_trains=True)
        if node.kind in (Kind.STATEFUL, Kind.OPAQUE):
            return replace(scope, is_delegated=True, in_state=False)
        return scope

    def _look_into(self, node: Node) -> Members | None:
        """Returns what the walk sees in an object, or None if it does not enter it."""
        value = node.value
        kind = node.kind
        if type(value) in (list, dict) and not value:  # most containers of most tasks
            return {}
        if kind is Kind.MODULE:
            return members_of(value, kind)
        if isinstance(value, Loader):
            return dict(generators_in(value.dataset))
        if _is_data_source(node):
            return dict([*generators_in(value), *enumerate(wrapped_by(value))])  # one of those may have a `state_dict`
        if kind is Kind.OPAQUE or isinstance(value, (*DATA_TYPES, LRScheduler)):
            return None
        if kind is Kind.STATEFUL and only_trains(value):
            return None
        if kind is Kind.OBJECT and id(value) in self._shared:
            return None
        if kind in CONTAINERS and _is_data(value, is_shared=id(value) in self._shared):
            return None
        return members_of(value, kind)

    def _enqueue(self, owner: Node, key: Any, value: Any, scope: Scope) -> None:
        kind = kind_of(value)
        if kind is Kind.SCALAR:
            return
        if owner.name:
            name = f"{owner.name}.{self._label(owner, key)}"
        elif key == "trial":
            return
        else:
            name = key
        if name == STATE:
            scope = replace(scope, in_state=True)
        elif name in self._transient:
            scope = replace(scope, is_transient=True)
        node = Node(name, value, kind, scope, key, owner)
        if name == STATE:
            self._waiting[_Rank.KEYED].appendleft(node)  # so that what it shares with attributes is saved whole
        else:
            self._waiting[self._rank(node, owner)].append(node)

    def _label(self, owner: Node, key: Any) -> str:
        if type(key) is str:
            return key
        if owner.kind is Kind.MODULE:
            return f"{key[0]}.{key[1]}" if key[0] in HOOK_TABLES else str(key[1])
        known = self.by_id.get(key if type(key) is int else id(key))
        if known is not None and known.kind not in CONTAINERS:
            return known.name
        return str(key)

    def _rank(self, node: Node, owner: Node) -> _Rank:
        if node.scope.is_transient and not owner.scope.is_transient:
            return _Rank.TRANSIENT
        if node.kind is Kind.TENSOR:
            return _Rank.KEYED if node.is_registered else _Rank.TENSOR
        if node.kind is Kind.DICT and _is_keyed_by_objects(node.value):
            return _Rank.KEYED_BY_OBJECTS
        if owner.kind in (Kind.SET, Kind.STATEFUL, Kind.OPTIMIZER, Kind.OPAQUE):
            return _Rank.INDIRECT
        if owner.kind is Kind.SEQUENCE or (node.scope.in_state and node.kind in SELF_SAVING):
            return _Rank.POSITIONAL
        return _Rank.KEYED


def contains(value: Any, is_wanted: Callable[[Any, Kind], bool]) -> bool:
    """Whether the value, or anything in its containers and plain objects, is wanted."""
    waiting = [value]
    seen = set()
    while waiting:
        item = waiting.pop()
        kind = kind_of(item)
        if kind is Kind.SCALAR or id(item) in seen:
            continue
        seen.add(id(item))
        if is_wanted(item, kind):
            return True
        if kind in CONTAINERS and len(item) > MAX_ITEMS:
            waiting += ends_of(item)
        elif kind in CONTAINERS or kind is Kind.OBJECT:
            waiting += members_of(item, kind).values()
    return False
