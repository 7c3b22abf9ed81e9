"""Shows output to the reader of a command's scores, without running anything."""

from tuner.planning.attempts import Attempt
from tuner.runners.command.execution import Output
from tuner.runners.command.scores.listener import Listener
from tuner.spec.settings.blocks import Loop, Objective


def listener_for(metric, **objective):
    attempt = Attempt(number=0, config={}, loop=Loop(length=None), seed=0)
    return Listener(Objective(metric=metric, mode="min", **objective), attempt)


def listen(output, metric="val_loss", piece=1 << 16, **objective):
    """Returns a listener that has heard some text, or pairs of a stream and text, or messages."""
    listener = listener_for(metric, **objective)
    for part in output if isinstance(output, list) else [("stdout", output)]:
        if not isinstance(part, tuple):
            listener.on_message(part)
            continue
        stream, text = part
        data = text if isinstance(text, bytes) else text.encode()
        for start in range(0, len(data), piece):
            listener.on_output(Output(stream, data[start : start + piece]))
    listener.finish()
    return listener


def evaluations(output, metric="val_loss", pattern=None, piece=1 << 16, **objective):
    """Returns the chosen series' evaluations, or None if the search would stop and list the candidates."""
    chooser = listen(output, metric, piece, pattern=pattern, **objective).chooser
    field = chooser.conclude()
    if len(field) == 1:
        return [reading.joined | reading.metrics for reading in field[0].readings]
    return None if any(chooser.candidates) else []
