"""Wraps a library's functions."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function or a method by `wrapper`, which gets the original before the call's own arguments."""
    original = getattr(owner, name, None)
    if original is None:
        print(f"tuner cannot follow this version of {owner.__name__}, which has no {name}.", file=sys.stderr)
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def call_after(owner: Any, name: str, listener: Callable[..., None]) -> None:
    """Makes a function or a method pass its arguments to `listener` once it has returned."""

    def call_both(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        listener(*args, **kwargs)
        return result

    wrap(owner, name, call_both)


def by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns a call's arguments by their names, whether it gave them by name or by position."""
    return dict(zip(inspect.signature(function).parameters, args), **kwargs)  # noqa: B905  (`strict` needs Python 3.10)
