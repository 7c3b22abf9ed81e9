"""Gives each trial on a worker the user's modules as their import left them. This module needs no torch."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

from tuner.core.files import IN_MEMORY
from tuner.runners.code.in_memory import provided_task
from tuner.runners.code.task_code import TaskCode
from tuner.runners.processes.state import log_handlers_kept
from tuner.training.state.contents import Contents

logger = logging.getLogger(__name__)


def _state_in(namespace: Mapping[str, Any], module_name: str) -> dict[str, Any]:
    """Returns a module's variables, with what the classes and functions that it defines hold."""
    state = {}
    for name, value in list(namespace.items()):
        if name.startswith("__") or name == "_abc_impl":
            continue
        state[name] = value
        cls = type(value)
        if cls.__name__ == "_lru_cache_wrapper":
            state[name] = value.cache_info().currsize
        elif issubclass(cls, type) and value.__module__ == module_name and value.__qualname__.endswith(name):
            own = {key: member for key, member in vars(value).items() if member is not value}
            state[name] = _state_in(own, module_name)
        elif cls is FunctionType and value.__module__ == module_name:
            with suppress(ValueError):  # a variable that has not been assigned
                enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
                state[name] = [value, value.__defaults__, value.__kwdefaults__, vars(value), enclosed]
    return state


def _file_of(name: str) -> str:
    """Returns the file of an imported module, without waking one that loads lazily."""
    spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
    return str(getattr(spec, "origin", None))


class FreshCode:
    """Imports the task, and imports it again after each trial that has changed anything in the user's modules.

    What a module loads at its top is thus loaded once on a worker, for as long as trials leave it as it is.

    Args:
        code: The user's code.
        importing: Returns the context for each import.

    Attributes:
        task: The class or the function, as it was last imported.
    """

    def __init__(self, code: TaskCode, importing: Callable[[], AbstractContextManager[None]]) -> None:
        self._code = code
        self._importing = importing
        self._folders = tuple(os.path.join(folder, "") for folder in (code.root, *code.package_folders))
        self._names: list[str] = []  # of all modules, when they were last looked at
        self._is_own: dict[str, bool] = {}  # by a module's name
        self._own_names: list[str] = []
        self._is_stale = False
        self._load()

    @property
    def stale_modules(self) -> set[str]:
        """The names of the modules that the next trial gets anew."""
        return {*self._modules, self.task.__module__} if self._is_stale else set()

    @contextmanager
    def for_a_trial(self) -> Iterator[Any]:
        """Yields the class or the function for one trial."""
        if self._is_stale:
            self._load_again()
        try:
            with log_handlers_kept():
                yield self.task
        finally:
            self._is_stale = self._digest != self._digest_now()
            for name in self._own_modules():
                if self._is_stale or name not in self._modules:  # one that a trial imported has no known first state
                    del sys.modules[name]

    def _load(self) -> None:
        with self._importing():
            self.task = self._code.load()
        self._modules = self._own_modules()
        self._digest = self._digest_now()
        self._is_stale = False

    def _load_again(self) -> None:
        try:
            self._load()
        except Exception as error:  # such as from registering something twice
            logger.warning(
                "An earlier trial changed a global of your code, and importing that code again raised %r. "
                "So this trial sees the change. Keep what a trial changes in its own variables.",
                error,
            )
            sys.modules.update(self._modules)

    def _own_modules(self) -> dict[str, ModuleType]:
        if provided_task():  # it is the caller's own object, and no copy
            return {}
        if (names := list(sys.modules)) != self._names:  # there are thousands, and most trials import nothing
            self._names = names
            self._sort_new_modules()
        return {name: sys.modules[name] for name in self._own_names if name in sys.modules}

    def _sort_new_modules(self) -> None:
        packages = {name: name.partition(".")[0] for name in self._names if name not in self._is_own}
        installed = {package for package in set(packages.values()) if "site-packages" in _file_of(package)}
        installed |= {"tuner", "__main__"}
        for name, package in packages.items():
            self._is_own[name] = package not in installed and self._is_source(_file_of(name))
        self._own_names = [name for name, is_own in self._is_own.items() if is_own]

    def _is_source(self, origin: str) -> bool:
        return origin.endswith(".py") and origin.startswith(self._folders) and "site-packages" not in origin

    def _digest_now(self) -> bytes:
        state = [_state_in(vars(module), name) for name, module in self._modules.items()]
        if self._code.task.startswith(f"{IN_MEMORY}:") and not provided_task():
            # A task that came as a pickle has brought its globals along, in a namespace that is no module's.
            members = [self.task, *getattr(self.task, "__dict__", {}).values()]
            namespaces = [member.__globals__ for member in members if type(member) is FunctionType]
            state += [_state_in(namespace, self.task.__module__) for namespace in namespaces[:1]]
        return Contents(state).digest
