"""Reads the configs of Hydra's basic and Optuna sweepers. Importing `parameters` or `translation` needs Hydra."""
