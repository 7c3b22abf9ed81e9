"""Measures the page of `tuner ui` on a large run, and what it costs a search."""
