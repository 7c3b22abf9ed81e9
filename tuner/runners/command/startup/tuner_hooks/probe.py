"""Looks at a training process from one of its other threads, without changing it. Workers and commands share this."""

from __future__ import annotations

import sys
from typing import Any

SAMPLE_SECONDS = 0.5
# The end of a library's file and a function in it, with the `Activity` that it stands for.
KNOWN_CALLS = (
    ("torch/utils/data/dataloader.py", "__next__", "data"),
    ("torch/utils/data/dataloader.py", "__iter__", "data"),
    ("torch/serialization.py", "save", "saving"),
    ("safetensors/torch.py", "save_file", "saving"),
    ("loops/evaluation_loop.py", "run", "evaluation"),  # Lightning's
    ("transformers/trainer.py", "evaluation_loop", "evaluation"),
)


def torch_cuda() -> Any:
    """Returns `torch.cuda` if this process has used it. Another thread may be in the middle of importing it."""
    cuda: Any = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None


def torch_peak_bytes() -> int:
    """Returns the most memory that torch has reserved on any one card."""
    cuda = torch_cuda()
    try:
        return max(map(cuda.max_memory_reserved, range(cuda.device_count())), default=0) if cuda else 0
    except RuntimeError:  # a failed kernel breaks every later call, which the trial itself will report
        return 0


def activity_of(thread: int | None) -> str | None:
    """Returns the activity of the outermost known call that a thread is in at this moment."""
    found = None
    frame = sys._current_frames().get(thread or 0)
    while frame:
        code = frame.f_code
        for file, function, activity in KNOWN_CALLS:
            if code.co_name == function and code.co_filename.endswith(file):
                found = activity
        frame = frame.f_back
    return found
