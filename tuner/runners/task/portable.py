"""A task with its settings, in a form that can be pickled and sent to a process that has no run to read."""

from __future__ import annotations

import atexit
import contextlib
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tuner.core.capabilities import BUILT_IN_LOOP
from tuner.methods.plateau import has_default_plateau
from tuner.record.code.snapshot import PACKAGES, PROJECT, take_snapshot
from tuner.runners.code.task_code import TaskCode
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.blocks import Objective, Plateau
from tuner.spec.task_source import TaskSource


@dataclass(frozen=True)
class PortableTask:
    """What `tuner.trainable` takes from a search file."""

    name: str
    base: dict[str, Any]
    loop: dict[str, Any]  # as written
    objective: Objective
    plateau: Plateau | None
    has_default_plateau: bool
    seed: int  # the search's
    code: TaskCode
    definition: Any  # the class itself, if the search was given that
    sources: dict[str, bytes]  # the Python files of the task's folder, for a node that cannot see it

    @classmethod
    def of(cls, spec: SearchFile) -> PortableTask:
        """Reads the task's code, without importing it. Raises InputError for a function or a command."""
        task = spec.task
        if not isinstance(task, TaskSource) or spec.capabilities is not BUILT_IN_LOOP:
            raise spec.error("tuner.trainable needs a tuner.Task. Give a function to tune.Tuner itself.", "task")
        sources = {}
        if spec.task_object is None:
            files = take_snapshot(task.root, spec.packages, always=[task.file] if task.file else []).files
            sources = {name: file.read_bytes() for name, file in files.items() if file.suffix == ".py"}
        return cls(
            name=spec.name,
            base=spec.secrets.fill(spec.configs.base),
            loop=spec.configs.loop,
            objective=spec.settings.objective,
            plateau=spec.settings.plateau,
            has_default_plateau=has_default_plateau(spec),
            seed=spec.settings.search.seed,
            code=TaskCode(str(task), task.root, spec.folder, tuple(package.parent for package in spec.packages)),
            definition=spec.task_object,
            sources=sources,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what this process has unpacked and imported."""
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    @property
    def working_folder(self) -> Path:
        """The folder in which the task runs."""
        return self._local_code.working_folder

    @cached_property
    def task_class(self) -> Any:
        """The task's class, which is imported once in each process."""
        if self.definition is not None:
            return self.definition
        with contextlib.chdir(self.working_folder):
            return self._local_code.load()

    @cached_property
    def _local_code(self) -> TaskCode:
        code = self.code
        entry = code.task.rpartition(":")[0]
        has_file = not entry.endswith(".py") or (code.root / entry).exists()
        if has_file and code.working_folder.is_dir():
            return code
        folder = Path(tempfile.mkdtemp(prefix="tuner-code-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        project = folder / PROJECT
        project.mkdir()
        for name, content in self.sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return replace(code, root=project, working_folder=project, package_folders=(folder / PACKAGES,))
