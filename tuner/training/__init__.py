"""The task, the trial and the training loop. It runs the same on a Ray worker and in a debugger."""
