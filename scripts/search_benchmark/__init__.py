"""Compares search methods by the compute that they need to reach a score. Run it with `python -m`."""
