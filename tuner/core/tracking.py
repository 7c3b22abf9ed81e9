"""What the workers and the follower agree on about a script's own W&B runs."""

from __future__ import annotations

import hashlib

# The ending that a script's `.wandb` file gets once its trial's run takes it in, so that nobody syncs it a second time.
WANDB_SCRIPT_LOG = ".wandb.log"


def wandb_run_id(search_id: str, trial: int) -> str:
    """Returns the id of a trial's W&B run."""
    return f"{hashlib.sha1(search_id.encode()).hexdigest()[:12]}-{trial}"
