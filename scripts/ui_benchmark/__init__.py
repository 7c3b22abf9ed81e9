"""Measures the page of `tuner ui` on a large run."""
