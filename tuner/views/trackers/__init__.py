"""Keeps other tools, and the live report, up to date with a run."""
