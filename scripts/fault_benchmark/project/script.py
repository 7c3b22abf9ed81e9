"""A script that saves its model in one of the usual ways, and a function that reports checkpoints."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from problem import EPOCHS, TARGET, loss_of, noise, note_step


def train_epoch(weights: list[float], lr: float) -> list[float]:
    note_step()
    time.sleep(0.15)
    return [weight + 2 * lr * (target + noise() - weight) for weight, target in zip(weights, TARGET, strict=True)]


def save(weights: list[float], epochs: int, folder: Path) -> None:
    """Overwrites the model in place. It has two files, so that a mix of two saves shows."""
    folder.mkdir(exist_ok=True)
    (folder / "model-first.json").write_text(json.dumps(weights[:4]))
    (folder / "model-second.json").write_text(json.dumps({"weights": weights[4:], "epochs": epochs}))


def load(folder: Path) -> tuple[list[float], int]:
    second = json.loads((folder / "model-second.json").read_text())
    return json.loads((folder / "model-first.json").read_text()) + second["weights"], second["epochs"]


def train_with_reports(config: dict[str, Any]) -> None:
    import tuner

    checkpoint = tuner.get_checkpoint()
    weights, done = load(checkpoint) if checkpoint else ([0.0] * len(TARGET), 0)
    for epoch in range(done + 1, EPOCHS + 1):
        weights = train_epoch(weights, config["lr"])
        with tempfile.TemporaryDirectory() as folder:
            save(weights, epoch, Path(folder))
            tuner.report({"val_loss": loss_of(weights)}, checkpoint=folder)


def train_and_print(lr: float, saves: str, output: Path) -> None:
    weights = [0.0] * len(TARGET)
    best = float("inf")
    for epoch in range(1, EPOCHS + 1):
        weights = train_epoch(weights, lr)
        loss = loss_of(weights)
        if saves == "before-a-best-score" and loss < best:
            save(weights, epoch, output)
        best = min(best, loss)
        print(f"epoch {epoch} val_loss={loss:.8f}")
        if saves == "after-each-score":
            save(weights, epoch, output)
    if saves == "at-the-end":
        save(weights, EPOCHS, output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--saves")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    if options.saves == "with-reports":
        train_with_reports({"lr": options.lr})
    else:
        train_and_print(options.lr, options.saves, options.output)
