"""A task that is given as a class or a function, such as one from a notebook cell, and not by the name of a file.

It reaches the workers as a pickle in the run's folder. That holds every global that the task uses, secrets included,
so it is sealed with a key that only the search's processes have, and deleted when the search stops.
"""

from __future__ import annotations

import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tuner.errors import InputError
from tuner.secrets.jobs import new_key, sealed
from tuner.secrets.placeholders import active
from tuner.storage.store import Store

PICKLE = "code/task.pickle"

_provided: ContextVar[Any] = ContextVar("task", default=None)


@contextmanager
def provided(task: Any) -> Iterator[None]:
    """Makes this class or function take the place of a run's own code within the block. None changes nothing."""
    token = _provided.set(task)
    try:
        yield
    finally:
        _provided.reset(token)


def provided_task() -> Any:
    """Returns what `provided` was given, or None outside its block."""
    return _provided.get()


def pickled(task: Any) -> bytes:
    """Returns the task with all that it refers to, and the folders from which this process imports modules."""
    import cloudpickle

    folders = [os.path.abspath(folder) for folder in sys.path]
    return pickle.dumps((folders, cloudpickle.dumps(task)))


def store_pickled(store: Store, task: bytes) -> None:
    """Writes what `pickled` gave into the run, and adds its key to the secrets that workers are given."""
    key = active().values[PICKLE] = new_key()
    store.write(PICKLE, sealed(task, key))


def unpickled(store: Store, name: str) -> Any:
    """Returns the task of a search that is running."""
    try:
        key = str(active().values[PICKLE])
        folders, task = pickle.loads(sealed(store.read(PICKLE), key))
    except (KeyError, FileNotFoundError):
        raise InputError(
            f"{store}: this run was given {name} as an object, so it has no copy of that code. "
            f"Define it again, and pass it: tuner.load_best(run, task={name})."
        ) from None
    sys.path += [folder for folder in folders if folder not in sys.path and os.path.isdir(folder)]
    return pickle.loads(task)


def local_modules(root: Path) -> list[Path]:
    """Returns the files under `root` that this process has imported, without installed packages."""
    files = set()
    for name, module in list(sys.modules.items()):
        origin = inspect.getattr_static(module, "__file__", None)
        if name.partition(".")[0] in ("tuner", "__main__") or not isinstance(origin, str):
            continue
        if origin.startswith(os.path.join(root, "")) and not origin.startswith((sys.prefix, sys.base_prefix)):
            files.add(Path(origin))
    return sorted(
        file for file in files if file.suffix == ".py" and "site-packages" not in file.parts and file.exists()
    )


def source_digest(task: Any) -> str:
    """Returns a digest that changes when the function, or a method of the class, is edited."""
    functions = [getattr(task, "func", task)]
    if isinstance(task, type):
        functions = [member for member in vars(task).values() if inspect.isfunction(member)]
    digest = hashlib.sha256()
    for function in functions:
        with suppress(OSError, TypeError):  # it was typed at a prompt, which keeps no source
            digest.update(inspect.getsource(function).encode(errors="replace"))
    return digest.hexdigest()[:16]
