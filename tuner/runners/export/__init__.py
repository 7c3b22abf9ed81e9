"""`tuner best --export`."""
