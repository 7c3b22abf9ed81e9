"""Reads what other tools have written: W&B sweeps and tables of results."""
