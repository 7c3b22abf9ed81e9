"""Compares population-based training with Ray Tune's and with `auto`. Run it with `python -m`."""
