"""Noisy, with faults that come from outside the trial."""

import ctypes
import errno
import os
import time

from noisy import Noisy
from notes import PROJECT, note

ERRORS = {
    "stale": lambda: OSError(errno.ESTALE, os.strerror(errno.ESTALE)),
    "reset": lambda: ConnectionResetError("the server hung up"),
    "from a loader": lambda: OSError("Caught OSError in DataLoader worker process 0.\nOSError: [Errno 5] I/O error"),
    "bug": lambda: ValueError("a bug"),
}


def take_fault(kind):
    """Whether a fault of this kind is waiting, as a file in the project's folder."""
    for file in PROJECT.glob(f".fault-{kind}-*"):
        try:
            file.unlink()
        except FileNotFoundError:
            continue
        return True
    return False


class Flaky(Noisy):
    def loss(self, batch):
        if self.training and self.trial.steps >= self.config.get("fault_step", 0):
            for kind, make in ERRORS.items():
                if take_fault(kind):
                    raise make()
            if take_fault("wrapped"):
                raise RuntimeError("cannot read the shard") from ERRORS["stale"]()
        return super().loss(batch)

    def evaluate(self, trial):
        if trial.is_final:
            note("finals", trial=trial.number, steps=trial.steps, epochs=trial.epochs, examples=trial.examples)
            (trial.folder / "predictions.txt").write_text("yes")
            if take_fault("final-stale"):
                raise ERRORS["stale"]()
            if take_fault("segfault"):
                ctypes.string_at(0)
            if take_fault("hang"):
                time.sleep(1000)
        return super().evaluate(trial)
