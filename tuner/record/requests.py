"""Requests to a running search. Each is a file of its own, so the ledger keeps its one writer."""

from __future__ import annotations

import json
import re
import time
import uuid
from collections.abc import Container
from dataclasses import asdict, dataclass, field

from tuner.storage.store import Store

FOLDER = "requests"
STOP = "stop"
ADD = "add"


@dataclass(frozen=True)
class Request:
    """A `tuner stop` or a `tuner add`."""

    action: str
    trial: int | None = None  # the one to stop; without it, the whole search stops
    values: list[str] = field(default_factory=list)  # of the trial to add, each as KEY=VALUE


def _path(name: str) -> str:
    return f"{FOLDER}/{name}.json"


def submit(store: Store, request: Request) -> str:
    """Leaves the request for the run's driver, and returns the name under which the ledger will answer it."""
    name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
    store.write(_path(name), json.dumps(asdict(request)).encode())
    store.make_durable(_path(name))
    return name


def withdraw(store: Store, name: str) -> None:
    """Takes back a request that has not been answered."""
    store.delete(_path(name))


def _read(store: Store, name: str) -> Request | None:
    try:
        request = Request(**json.loads(store.read(_path(name))))
    except (ValueError, TypeError):
        return None
    has_texts = isinstance(request.values, list) and all(isinstance(text, str) for text in request.values)
    if request.action in (STOP, ADD) and isinstance(request.trial, int | None) and has_texts:
        return request
    return None


def pending(store: Store, answered: Container[str]) -> dict[str, Request | None]:
    """Returns the requests that have no answer, by name and oldest first. One that cannot be read is None."""
    matches = (re.fullmatch(rf"{FOLDER}/([\w-]+)\.json", path) for path in sorted(store.sizes(FOLDER)))
    return {match[1]: _read(store, match[1]) for match in matches if match and match[1] not in answered}
