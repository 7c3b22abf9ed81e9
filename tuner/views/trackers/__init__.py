"""Keeps Comet and TensorBoard up to date with a run."""
