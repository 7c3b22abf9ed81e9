"""Reads and writes what an object or a container holds, as one dict whatever its type."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from operator import is_
from types import MemberDescriptorType
from typing import Any

from torch import nn

from tuner.training.introspection.kinds import Kind

Members = dict[Any, Any]

# A module's members are keyed by (table, name), and its hooks by (table, position, whether it takes kwargs).
PARAMETER = "_parameters"
BUFFER = "_buffers"
NON_PERSISTENT_BUFFER = "_non_persistent_buffers"
SUBMODULE = "_modules"
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
CLASS = "__class__"  # a lazy module changes its class in its first forward pass

_PLAIN_KEYS = (tuple, str, int)  # which a reading may make anew
_MODULE_INTERNALS = frozenset({*vars(nn.Module()), "_compiled_call_impl"})
_OPTIMIZER_INTERNALS = frozenset({"state", "param_groups", "defaults", "step"})


class _Absent:
    """Stands for a member that an object does not have."""


ABSENT = _Absent()


@lru_cache(maxsize=4096)
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    owners = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return {name: slot for base in owners for name, slot in vars(base).items() if type(slot) is MemberDescriptorType}


def attributes_of(owner: Any) -> Members:
    """An object's own attributes, read without running its properties or its `__getattr__`."""
    cls: type = type(owner)
    attributes = {}
    with suppress(AttributeError):
        attributes.update(object.__getattribute__(owner, "__dict__"))
    for name, slot in _slots(cls).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(owner)
    return attributes


def _module_members(module: nn.Module) -> Members:
    own = vars(module)
    members: Members = {CLASS: type(module)}
    for name, parameter in own[PARAMETER].items():
        members[PARAMETER, name] = parameter
    for name, buffer in own[BUFFER].items():
        is_persistent = name not in own["_non_persistent_buffers_set"]
        members[BUFFER if is_persistent else NON_PERSISTENT_BUFFER, name] = buffer
    for name, submodule in own[SUBMODULE].items():
        members[SUBMODULE, name] = submodule
    for table in HOOK_TABLES:
        for position, (handle, hook) in enumerate(own[table].items()):
            members[table, position, handle in own[f"{table}_with_kwargs"]] = hook
    for name in own:
        if name not in _MODULE_INTERNALS:
            members[name] = own[name]
    return members


def members_of(owner: Any, kind: Kind) -> Members:
    """Returns a copy of what an object holds: its items, or its attributes."""
    if kind is Kind.MODULE:
        return _module_members(owner)
    if kind is Kind.DICT:
        return dict(owner.items())
    if kind in (Kind.SEQUENCE, Kind.SET):
        return dict(enumerate(owner))
    attributes = attributes_of(owner)
    if kind is Kind.OPTIMIZER:
        return {
            name: value
            for name, value in attributes.items()
            if name not in _OPTIMIZER_INTERNALS and not name.startswith("_optimizer_")
        }
    return attributes


def is_untouched(before: Members, now: Members) -> bool:
    """Returns whether two readings of an object's members hold the very same objects, under the same keys."""
    if len(before) != len(now) or not all(map(is_, before.values(), now.values())):
        return False
    return all(map(is_, before, now)) or all(
        old is new or (type(old) in _PLAIN_KEYS and type(old) is type(new) and old == new)
        for old, new in zip(before, now, strict=True)
    )


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Sets or, for `ABSENT`, removes an attribute. It works on a frozen dataclass too."""
    cls: type = type(owner)
    slot = _slots(cls).get(name)
    if slot is None and value is ABSENT:
        vars(owner).pop(name, None)
    elif slot is None:
        vars(owner)[name] = value
    elif value is ABSENT:
        with suppress(AttributeError):
            slot.__delete__(owner)
    else:
        slot.__set__(owner, value)


def _set_hooks(module: nn.Module, table: str, members: Members) -> None:
    keys = sorted(key for key in members if isinstance(key, tuple) and key[0] == table)
    hooks = vars(module)[table]
    handles = {id(hook): handle for handle, hook in hooks.items()}
    hooks.clear()
    for key in keys:
        hook = members[key]
        if id(hook) in handles:  # so that the task's handle still removes it
            hooks[handles.pop(id(hook))] = hook
        elif table == "_forward_hooks":
            module.register_forward_hook(hook, with_kwargs=key[2])
        else:
            module.register_forward_pre_hook(hook, with_kwargs=key[2])


def _set_module_tables(module: nn.Module, members: Members) -> None:
    own = vars(module)
    for table in (PARAMETER, BUFFER, SUBMODULE, "_non_persistent_buffers_set"):
        own[table].clear()
    for key, value in members.items():
        if not isinstance(key, tuple) or key[0] in HOOK_TABLES:
            continue
        table, name = key
        if table == NON_PERSISTENT_BUFFER:
            own["_non_persistent_buffers_set"].add(name)
            table = BUFFER
        own[table][name] = value
    for table in HOOK_TABLES:
        _set_hooks(module, table, members)
    if type(module) is not members[CLASS]:
        module.__class__ = members[CLASS]


def set_members(owner: Any, kind: Kind, members: Members) -> None:
    """Makes the owner hold exactly these members. It stays the same object, so its aliases see the change."""
    if kind is Kind.DICT:
        owner.clear()
        for key, value in members.items():
            owner[key] = value
    elif kind is Kind.SEQUENCE:
        owner.clear()
        owner.extend(members.values())
    elif kind is Kind.SET:
        owner.clear()
        owner.update(members.values())
    else:
        for key in [*members_of(owner, kind), *members]:
            if isinstance(key, str) and key != CLASS:
                set_attribute(owner, key, members.get(key, ABSENT))
        if kind is Kind.MODULE:
            _set_module_tables(owner, members)
