"""A task that downloads its data once on each worker, reads it late, and shares a file among its ranks."""

import os
from pathlib import Path

import torch.distributed as dist
from notes import note

import tuner


def wait_for_all_ranks():
    if dist.is_initialized():
        dist.barrier()


def download():
    note("downloads")
    os.makedirs("data", exist_ok=True)
    Path("data/train").write_text("10")
    wait_for_all_ranks()
    return Path("data/train").resolve()


def share_a_file(number):
    if not dist.is_initialized() or dist.get_rank() == 0:
        with open("scale", "a") as file:
            file.write(str(number))
    wait_for_all_ranks()


class Downloading(tuner.Task):
    def setup(self, config, trial):
        self.data = trial.cached("data", download)
        share_a_file(config["x"])

    def train_step(self, trial):
        note("read", scale=Path("scale").read_text())

    def evaluate(self, trial):
        return {"score": int(self.data.read_text()) * int(Path("scale").read_text())}


class Preprocessing(Downloading):
    """Leaves a file that differs each time that it is made, and reads it only as it evaluates."""

    def setup(self, config, trial):
        super().setup(config, trial)
        Path("notes").write_text("overwritten")
        if not Path("features").exists():
            Path("features").write_text(str(0 if trial.is_loading else config["x"]))

    def evaluate(self, trial):
        return {"score": float(Path("features").read_text())}
