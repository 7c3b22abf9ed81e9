"""Imports a task, from its own folder or from a run's copy of that folder. This module needs no torch."""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from tuner.core.files import IN_MEMORY
from tuner.errors import TaskError, suggest
from tuner.record.code.archive import unpack_snapshot
from tuner.record.code.origin import search_folder
from tuner.record.code.snapshot import PACKAGES, PROJECT
from tuner.record.events import DriverStarted
from tuner.runners.code.in_memory import provided_task, unpickled
from tuner.spec.loading.secret_values import restore_secrets
from tuner.storage.store import Store

_extracted: dict[str, Path] = {}


class _AtHomeLoader(SourceFileLoader):
    """Runs the run's copy of a module under the original's `__file__`, so that data beside the original is found."""

    original: str

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = self.original
        super().exec_module(module)


class _AtHomeFinder:
    """Gives each module that is imported from a run's copy an `_AtHomeLoader`."""

    def __init__(self) -> None:
        self.homes: dict[str, str] = {}  # the original of each copied folder

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None or not spec.origin.endswith(".py"):
            return spec
        for copy, home in self.homes.items():
            if _is_under(spec.origin, [copy]):
                loader = _AtHomeLoader(name, spec.origin)
                loader.original = home + spec.origin.removeprefix(copy)
                spec.loader = loader
                break
        return spec


def _is_under(path: str, folders: Iterable[str | Path]) -> bool:
    """Returns whether the path is one of the folders, or lies in one."""
    return f"{path}{os.sep}".startswith(tuple([f"{folder}{os.sep}" for folder in folders]))


def _origin_of(module: ModuleType) -> str:
    """Returns the file of a module or the folder of a namespace package, or "" if it has neither."""
    spec = getattr(module, "__spec__", None)
    if spec is None:
        return ""
    return str(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))


_finder = _AtHomeFinder()


@dataclass(frozen=True)
class TaskCode:
    """Where the user's code is, and how to import it."""

    task: str  # file.py:Class relative to the root, or module:Class
    root: Path
    working_folder: Path  # the search file's, of which trials get a copy
    package_folders: tuple[Path, ...] = ()
    home: Path | None = None  # the folder that `root` is a copy of, where this machine can see it
    command: tuple[str, ...] = ()  # its words, where a command takes the place of the task
    is_function: bool = False  # or a command; in any case not a Task
    store: Store | None = None  # the run, which holds a task that was given as an object
    driver: DriverStarted | None = None  # whose code this is

    @property
    def _is_copy(self) -> bool:
        return self.root.parent in _extracted.values()

    @property
    def files(self) -> list[Path]:
        """The files of the run's copy, relative to `root`. There are none where `root` is the user's own folder."""
        if not self._is_copy:
            return []
        return [file.relative_to(self.root) for file in self.root.rglob("*") if file.is_file()]

    def at_home(self, text: str) -> str:
        """Returns a text, such as a traceback, with the user's files named in place of their copies."""
        if not self._is_copy:
            return text
        return text.replace(str(self.root), str(self.home or "<the run's copy>"))

    @property
    def _import_folders(self) -> list[Path]:
        folders = [self.root, *self.package_folders]
        entry = self.task.rpartition(":")[0]
        if entry.endswith(".py"):
            folders.insert(0, (self.root / entry).parent)
        return list(dict.fromkeys(folders))

    def _activate(self) -> None:
        """Makes imports find this code from now on."""
        self._forget_other_copies()
        self._set_import_path()
        if self.home:
            _finder.homes[str(self.root)] = str(self.home)
            if _finder not in sys.meta_path:
                sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)
        importlib.invalidate_caches()

    def _forget_other_copies(self) -> None:
        """Removes the modules that another copy of the code has imported. Two runs may each have a `model.py`."""
        own_names: set[str] = set()
        for folder in filter(Path.is_dir, self._import_folders):
            own_names.update(path.stem for path in folder.iterdir())
        own_names -= {"tuner", "__main__"}  # to import the latter again would run the caller's program again

        copies = list(_extracted.values())
        if self.home:
            copies.append(self.home)
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] not in own_names:
                continue
            origin = _origin_of(module)
            if "site-packages" in origin or _is_under(origin, [self.root]):
                continue
            if _is_under(origin, copies):
                del sys.modules[name]

    def _set_import_path(self) -> None:
        folders = self._import_folders
        copies = list(map(str, _extracted.values()))
        others = [path for path in sys.path if Path(path) not in folders and not _is_under(path, copies)]
        if self.home and str(self.home) not in others:
            others.append(str(self.home))  # for modules that the copy left out, such as git-ignored ones
        sys.path[:] = [*map(str, folders), *others]

    def _import_file(self, file: Path) -> ModuleType:
        name = file.stem
        loaded = sys.modules.get(name)
        if loaded and _origin_of(loaded) == str(file):
            return loaded
        if loaded or not name.isidentifier():
            name = f"_tuner_task_{abs(hash(file))}"
        loader = _AtHomeLoader(name, str(file))
        loader.original = str((self.home or self.root) / file.relative_to(self.root))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        return module

    def load(self) -> Any:
        """Returns the task's class or function. The caller first enters `working_folder`, or a copy of it."""
        entry, _, name = self.task.rpartition(":")
        found = provided_task() or self._find(entry, name)
        check_task(found, name, is_function=self.is_function)
        return found

    def _find(self, entry: str, name: str) -> Any:
        self._activate()
        if entry == IN_MEMORY and self.store:
            return unpickled(self.store, name)
        if entry.endswith(".py"):
            module = self._import_file(self.root / entry)
        else:
            module = importlib.import_module(entry)
        found = getattr(module, name, None)
        if found is None:
            names = [defined for defined, value in vars(module).items() if callable(value)]
            raise TaskError(f"{entry} has no {name!r}. {suggest(name, names)}")
        return found


def check_task(found: Any, name: str, *, is_function: bool) -> None:
    """Raises TaskError unless this is a function that takes a config, or else a subclass of `Task`."""
    if is_function and isinstance(found, type):
        raise TaskError(f"{name} is a class, and a Task needs a length. Add it, like `loop: {{length: 20 epochs}}`.")
    if is_function:
        try:
            inspect.signature(found, follow_wrapped=False).bind({})
        except TypeError as error:
            raise TaskError(f"{name} cannot be called with a config ({error}). Write `def {name}(config):`.") from None
    elif callable(found) and not isinstance(found, type):
        raise TaskError(f"{name} is not a tuner.Task, and no `def` defines it. Write `def {name}(config):`.")
    elif not isinstance(found, type) or not issubclass(found, importlib.import_module("tuner.training.task").Task):
        raise TaskError(f"{name} is not a tuner.Task. Write `class {name}(tuner.Task):`.")


def _remove_copy(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits the handler, and its parent still needs the copy
        shutil.rmtree(folder, ignore_errors=True)


def _extract(store: Store, archive: str, home: Path | None) -> Path:
    key = store.address(archive)
    if key not in _extracted:
        folder = Path(tempfile.mkdtemp(prefix="tuner-code-", dir=os.environ.get("TUNER_SCRATCH"))).resolve()
        atexit.register(_remove_copy, folder, os.getpid())
        unpack_snapshot(store, archive, folder, home)
        (folder / PROJECT).mkdir(exist_ok=True)
        _extracted[key] = folder
    return _extracted[key]


def code_of_run(store: Store, driver: DriverStarted) -> TaskCode:
    """Returns the code as it was when that driver started, and gives this process the run's secrets."""
    restore_secrets(store, driver)
    folder = search_folder(store, driver)
    home = None
    if folder:
        home = Path(os.path.normpath(folder / driver.root_from_folder))
    copy = _extract(store, driver.code, home)
    return TaskCode(
        task=driver.task,
        root=copy / PROJECT,
        working_folder=folder or copy / PROJECT,
        package_folders=tuple(filter(Path.is_dir, [copy / PACKAGES])),
        home=home,
        command=tuple(driver.command or ()),
        is_function=driver.has_own_loop,
        store=store,
        driver=driver,
    )
