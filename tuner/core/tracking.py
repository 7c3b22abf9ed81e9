"""What the workers and the follower agree on about a script's own logs."""

from __future__ import annotations

import hashlib
import re

# The ending that a script's `.wandb` file gets once its trial's run takes it in, so that nobody syncs it a second time.
WANDB_SCRIPT_LOG = ".wandb.log"
# A file in `${trial_dir}`, with a line of two times for each resume of a loop: when the attempt that made the
# checkpoint was at the place to resume, and when the resumed one got there. The variable has its path under a tracker.
RESUMES_FILE = ".tuner-resumes"
RESUMES_VARIABLE = "TUNER_RESUMES_FILE"
# The paths of the files that a trial's code has logged and that its tracker is sent, by the tracker's key.
LOGGED_FILES = {
    "mlflow": re.compile(r"/mlruns/[^/.]+/[\da-f]{32}/artifacts/"),
    "wandb": re.compile(r"/wandb/offline-run-[^/]+/files/media/"),
}


def wandb_run_id(search_id: str, trial: int) -> str:
    """Returns the id of a trial's W&B run."""
    return f"{hashlib.sha1(search_id.encode()).hexdigest()[:12]}-{trial}"
