"""The model with which `auto` predicts what a config will score."""
