"""Measures GPUs: a monitor in each worker reads them, and a meter in the driver records what they say."""
