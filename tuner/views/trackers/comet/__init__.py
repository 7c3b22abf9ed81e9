"""Keeps Comet up to date with a run."""
