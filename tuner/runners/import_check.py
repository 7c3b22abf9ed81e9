"""Run as a child process, to learn whether a task imports without loading torch into the driver."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from pathlib import Path

from tuner.errors import TaskError
from tuner.runners.code.task_code import TaskCode
from tuner.runners.working_folder.image import freeze

MARK = "\n--- the import failed ---\n"


def main(scratch: str, kind: str, task: str, root: str, folder: str, *package_folders: str) -> None:
    """Imports the task in a copy of its folder under `scratch`, and exits with 1 and its traceback if that fails."""
    gc.disable()  # collections find nothing in an import, and take a fifth of its time
    code = TaskCode(task, Path(root), Path(folder), tuple(map(Path, package_folders)), is_function=kind == "function")
    os.chdir(freeze(code, Path(scratch)))
    try:
        code.load()
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(root)]
        frames = [frame for frame in frames if not frame.filename.startswith(str(Path(__file__).parent))]
        lines = [f"{error}\n"] if isinstance(error, TaskError) else traceback.format_exception_only(error)
        print(MARK + "".join(traceback.format_list(frames) + lines), flush=True)
        os._exit(1)
    os._exit(0)  # without waiting for threads that the import started, or for torch to unload


if __name__ == "__main__":
    main(*sys.argv[1:])
