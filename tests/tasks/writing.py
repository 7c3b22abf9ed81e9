"""Functions and tasks that use relative paths, as code that was written for one run at a time does."""

import logging
import os
import sys
from pathlib import Path

from notes import is_first_time, note

import tuner

OUT = Path("out").resolve()
OUT.mkdir(exist_ok=True)


def careless(config):
    found = {path: Path(path).read_text() for path in ("last", "out/best", "mine", "gone") if os.path.exists(path)}
    note("found", files=found)
    for path in ("last", OUT / "best", "mine") * 200:  # more events than one read takes
        Path(path).write_text(str(config["x"]))
    os.remove("gone")
    if config["x"] < 0:
        raise ValueError("on purpose")
    tuner.report({"score": config["x"]}, checkpoint="out/best")


def logs(config):
    if not hasattr(sys, "library_log"):
        sys.library_log = open("train.log", config["mode"], buffering=1)  # noqa: SIM115
    print(config["x"], file=sys.library_log)
    return config["x"]


def adds_a_handler(config):
    os.mkdir("logs")
    logging.getLogger("experiment").addHandler(logging.FileHandler("logs/train.log"))
    logging.getLogger("experiment").warning(config["x"])
    return float(Path("logs/train.log").read_text())


def keeps_its_best(config):
    """Saves its best model in its first epoch, and at the end loads it by the absolute path in its checkpoint."""
    first, best = 1, os.path.abspath("best")
    if folder := tuner.get_checkpoint():
        done, best = (folder / "state").read_text().split()
        first = int(done) + 1
        note("resumes", x=config["x"])
    for epoch in range(first, 5):
        if epoch == 1:
            Path(best).write_text(str(config["x"]))
        if epoch == 4 and is_first_time("fault"):
            if config["fault"] == "death":
                os._exit(1)
            raise ConnectionError("the data is away")
        Path("state").write_text(f"{epoch} {best}")
        tuner.report({"score": float(Path(best).read_text()) + epoch}, checkpoint="state")


def appends_to_data(config):
    with open("data/large", "a") as file:
        file.write("more")
    return 1
