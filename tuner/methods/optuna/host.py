"""What the bridge needs of the planner. This module does not import Optuna."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass

from tuner.core.states import SearchState
from tuner.record.events import Event, SearchEnded
from tuner.record.text import one_line


@dataclass(frozen=True)
class Host:
    """The planner, as a sampler or a pruner of Optuna's reaches it.

    Attributes:
        write: Records an event.
        halt: Ends the search, once running trials have saved.
        may_wait: Says whether the driver can wait for the sampler without keeping a worker from its answer. It gets
            the number of the trial that is waiting for the sampler itself, if one is.
    """

    write: Callable[[Event], None]
    halt: Callable[[SearchEnded], None]
    may_wait: Callable[[int | None], bool]


class OutsideTheSpace(Exception):
    """A sampler has suggested a value that its parameter cannot take."""


def failure(plugin: object, error: BaseException) -> SearchEnded:
    """Returns the ending of a search whose sampler or pruner has raised this error."""
    what = str(error) if isinstance(error, OutsideTheSpace) else f"raised {type(error).__name__}: {error}"
    reason = one_line(f"{type(plugin).__name__} {what}", 1000).removesuffix(".")
    return SearchEnded(state=SearchState.FAILED, reason=reason, traceback="".join(traceback.format_exception(error)))
