"""Keeps W&B up to date with a run."""

import os

os.environ["WANDB_ERROR_REPORTING"] = "false"  # before W&B is imported
