"""Reads the sweep files of Weights & Biases (W&B)."""
