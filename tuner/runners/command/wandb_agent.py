"""Has moved."""

from tuner.runners.command.inputs.wandb_agent import repeat_variables as repeat_variables
