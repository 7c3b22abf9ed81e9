"""Clears up after a trial: the state of its process, and the processes that it has started."""
