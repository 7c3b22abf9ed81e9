"""The scanner finds what a script has written to its copy, and reads nothing else of it."""

import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from tuner.runners.command.models.packing import Folders
from tuner.runners.command.models.scanner import FileScanner
from tuner.runners.working_folder.changes import WatchedFolder, listing_of


@pytest.fixture
def folders(tmp_path):
    """A copy whose project lies under `.cache`, has two files, and is beside a link to a neighbour."""
    copy = tmp_path / "copy"
    working = copy / ".cache/project"
    working.mkdir(parents=True)
    for name in ("old.pt", "run.sh"):
        (working / name).write_text("the user's")
    (working.parent / "neighbour").symlink_to(tmp_path)
    with closing(WatchedFolder()) as watched:
        yield Folders(tmp_path / "own", working, copy, lambda: watched.listing(copy))


def found(scanner, folders):
    return {os.path.relpath(path, folders.working) for path in scanner.files()}


@pytest.mark.parametrize(
    ("steps", "names"),
    [
        (["cat old.pt", "chmod +x run.sh"], set()),
        (["echo > old.pt", "true"], {"old.pt"}),
        (["cp -p old.pt new.pt", "mv old.pt aside", "mv aside old.pt"], {"new.pt", "old.pt"}),
        (["mkdir -p ../a/b; echo > ../a/b/net", "mv ../a ../c"], {"../c/b/net"}),
        (["ln -sfn project ../neighbour"], {"../neighbour"}),
        (["echo > net", "rm net; mkdir net; echo > net/part"], {"net/part"}),
        (["mkdir -p .cache/hub __pycache__; echo > .cache/hub/net; echo > __pycache__/train.pyc"], set()),
    ],
)
def test_only_what_was_written_is_found(folders, steps, names):
    scanner = FileScanner(folders, lambda folder: None)
    for step in steps:
        subprocess.run(step, shell=True, cwd=folders.working, check=True)
        scanner.files()
    assert found(scanner, folders) == names


def churn(folder, seed):
    draw = random.Random(seed)
    for _ in range(600):
        path, other = (folder.joinpath(*draw.choices("abc", k=draw.randint(1, 3))) for _ in range(2))
        action = draw.choice(["write", "write", "make", "make", "rename", "remove", "unlink"])
        with suppress(OSError):  # the draw does not fit what is there
            if action == "write":
                path.write_bytes(draw.randbytes(draw.randint(0, 9)))
            elif action == "make":
                path.mkdir(parents=True)
            elif action == "rename":
                path.rename(other)
            elif action == "remove":
                shutil.rmtree(path)
            else:
                path.unlink()


@pytest.mark.parametrize("seed", range(5))
def test_looking_while_a_script_works_loses_nothing(folders, seed):
    scanner = FileScanner(folders, lambda folder: None)
    with ThreadPoolExecutor() as pool:
        script = pool.submit(churn, folders.working, seed)
        while not script.done():
            scanner.files()
    script.result()
    files = {str(path.relative_to(folders.working)) for path in folders.working.rglob("*") if path.is_file()}
    assert found(scanner, folders) == files - {"old.pt", "run.sh"}
    assert folders.list_copy() == listing_of(folders.copy)
