"""Gives tuner and its rivals the same work on one GPU."""
