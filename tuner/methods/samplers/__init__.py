"""Samplers choose the config of each new trial."""
