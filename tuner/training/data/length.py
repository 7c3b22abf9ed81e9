"""Converts the length of training into steps."""

from __future__ import annotations

import math

from tuner.errors import TaskError
from tuner.spec.settings.amounts import ROUNDING
from tuner.spec.settings.blocks import Loop
from tuner.training.data.stream import BatchStream


def total_steps(loop: Loop, stream: BatchStream, *, has_custom_count: bool) -> int:
    """Returns the number of steps in `loop.length`, if each step draws one update's batches.

    Raises:
        TaskError: If the number cannot be known in advance.
    """
    length = loop.length
    if length.unit == "steps":
        return int(length.value)
    if length.unit == "seconds":
        raise TaskError(
            "trial.total_steps is unknown for a timed length. Use trial.progress, or give loop.length in steps."
        )
    if not stream.has_data:
        raise TaskError("trial.total_steps depends on the data. Set self.train_data before asking for it.")

    loader = stream.loader
    batches_per_epoch = loader.known_length
    batch_size = loader.batch_size
    if length.unit == "examples" and (not batch_size or has_custom_count):
        raise TaskError("trial.total_steps is unknown where batches vary in size. Give loop.length in steps or epochs.")
    if not batches_per_epoch:
        if length.unit == "examples":
            return math.ceil(length.value / (batch_size * loop.accumulate))
        raise TaskError("trial.total_steps is unknown for data without a length. Give loop.length in steps.")

    if length.unit == "epochs":
        epochs = int(length.value)
        more_batches = length.value % 1 * batches_per_epoch
    else:
        sized = loader.sampler if hasattr(loader.sampler, "__len__") else loader.dataset
        examples_per_epoch = min(len(sized), batches_per_epoch * batch_size)
        epochs, more_examples = divmod(int(length.value), examples_per_epoch)
        more_batches = more_examples / batch_size
    steps_per_epoch = math.ceil(batches_per_epoch / loop.accumulate)
    return epochs * steps_per_epoch + math.ceil(more_batches / loop.accumulate - ROUNDING)
