"""Functions that use both relative paths and paths made from `__file__`."""

import os
import subprocess
import time
from pathlib import Path

HERE = Path(__file__).parent


def child_writes_here(config):
    subprocess.run(["sh", "-c", "echo 1 > $(echo score)"], cwd=HERE, check=True)
    return float(Path("score").read_text())


def child_reads_here(config):
    Path("score").write_text("1")
    return float(subprocess.check_output(["cat", "score"], cwd=HERE))


def writes_here(config):
    (HERE / "score").write_text("1")
    return float(Path("score").read_text())


def saves_here(config):
    import torch

    torch.save(1, HERE / "score")
    return torch.load("score")


def reads_here(config):
    Path("score").write_text("1")
    return float((HERE / "score").read_text())


def makes_the_other_folder(config):
    os.mkdir("out")
    (HERE / "out/score").write_text("1")


def keeps_them_apart(config):
    """Keeps a log in each folder, and reads a file that the user edits meanwhile."""
    subprocess.run(["true"], cwd=HERE, check=True)
    for log in (Path("log"), HERE / "log"):
        with log.open("a") as stream:
            stream.write("x")
    time.sleep(0.03)  # for the disk's clock
    user = os.posix_spawn("/bin/sh", ["sh", "-c", f"echo 5 > {HERE}/score"], {})  # which nothing watches
    os.waitpid(user, 0)
    return float(Path("score").read_text()) + len((HERE / "log").read_text())
