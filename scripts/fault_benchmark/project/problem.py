"""What every kind of code learns: eight weights, whose loss is their distance from a target."""

import os
import random

TARGET = [0.5, -0.5, 1.0, -1.0, 0.25, -0.25, 0.75, -0.75]
EPOCHS = 6
# No seed reaches this, as with a GPU's kernels. So an attempt's model never has another attempt's score.
_NOISE = random.SystemRandom()


def loss_of(weights: list[float]) -> float:
    return sum((weight - target) ** 2 for weight, target in zip(weights, TARGET, strict=True)) / len(TARGET)


def noise() -> float:
    """Returns enough noise that a training's last model is often not its best."""
    return _NOISE.gauss(0, 0.5)


def note_step() -> None:
    """Writes a line, in which the benchmark can hold the training."""
    with open(os.environ.get("PROGRESS", os.devnull), "a") as file:
        file.write("step\n")
